use std::time::Duration;

use mircuda::{Compiler, DeviceBuffer, Event, MemoryPool, Stream, cuda_export};

use crate::{Result, check, embedded};

cuda_export!(SumWords = "sum_words"(words: &DeviceBuffer<u32>, groups: u64, total: &mut DeviceBuffer<u32>));

const RUNS: u32 = 5;
const MARK: [u32; 4] = [1, 20, 300, 4000];

/// Measures the bytes a second of a kernel that only reads `bytes` of device memory.
///
/// It takes the best of five runs, and fails if the kernel's checksum is wrong. Use far more bytes
/// than the L2 cache holds.
pub fn read_bandwidth(
    compiler: &Compiler,
    pool: &MemoryPool,
    stream: &Stream,
    bytes: usize,
) -> Result<f64> {
    check::require(bytes >= 16, "the size of a read", bytes, "at least 16 bytes")?;
    let kernel = compiler.load(&embedded::PROBE)?.kernel::<SumWords>()?;
    let groups = bytes / 16;
    let words = pool.allocate(stream, groups * 4)?;
    stream.write(&MARK, &mut words.view(words.len() - 4..words.len())?)?;
    let mut total = pool.allocate(stream, 1)?;

    let context = stream.context();
    let config = embedded::blocks(context.device().multiprocessors as u32 * 16, 512, 0);
    let (start, end) = (Event::timed(context)?, Event::timed(context)?);
    let mut best = Duration::MAX;
    for _ in 0..RUNS {
        stream.record(&start)?;
        // SAFETY: the kernel reads `groups` aligned groups of four words, and adds to one word.
        unsafe { kernel.launch(stream, config, (&words, groups as u64, &mut total)) }?;
        stream.record(&end)?;
        end.synchronize()?;
        best = best.min(end.elapsed_since(&start)?);
    }

    let (actual, expected) = (stream.read(&total)?[0], RUNS * MARK.iter().sum::<u32>());
    check::require(actual == expected, "the checksum of a read", actual, expected)?;
    Ok((groups * 16) as f64 / best.as_secs_f64())
}
