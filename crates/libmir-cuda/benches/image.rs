//! Times the encoding of one image, from pixels on the host to rows on the device. Only the tower
//! is loaded, with random weights.
//!
//! `cargo bench -p libmir-cuda --bench image -- FOLDER [WIDTH HEIGHT]`

use std::error::Error;
use std::time::{Duration, Instant};

use libmir_cuda::libmir_models::{Checkpoint, Image};
use libmir_cuda::{CudaBackend, CudaImageEncoder};

const WARM_UP_RUNS: usize = 5;
const RUNS: usize = 21;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let (folder, width, height) = match &arguments[..] {
        // 280 blocks of 48 x 48.
        [folder] => (folder, 960, 672),
        [folder, width, height] => (folder, width.parse()?, height.parse()?),
        _ => {
            eprintln!("to time an image, give a folder with a config.json: FOLDER [WIDTH HEIGHT]");
            return Ok(());
        }
    };
    let checkpoint = Checkpoint::random(folder, 0)?.with_vision()?;
    let backend = CudaBackend::new(0)?;
    let mut encoder = CudaImageEncoder::load(&backend, &checkpoint)?;
    let pixels: Vec<_> = (0..width * height * 3).map(|_| fastrand::u8(..)).collect();
    let image = Image::new(encoder.spec(), width, height, pixels)?;
    let elements = image.tokens() * checkpoint.spec().hidden_size;
    let mut rows = backend.pool().allocate(backend.stream(), elements)?;

    let mut times: Vec<Duration> = Vec::new();
    for _ in 0..WARM_UP_RUNS + RUNS {
        let started = Instant::now();
        encoder.encode(&image, &mut rows)?;
        backend.synchronize()?;
        times.push(started.elapsed());
    }
    if !backend.stream().read(&rows)?.iter().all(|value| value.is_finite()) {
        return Err("the rows are not finite".into());
    }
    let times = &mut times[WARM_UP_RUNS..];
    times.sort();
    println!("{image:?}: median {:.2?}, least {:.2?}", times[RUNS / 2], times[0]);
    Ok(())
}
