//! A drafter that reads hidden states, inside a step's graph: `cargo run --release --example drafter FOLDER`

mod heads;

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_runtime::{Engine, EngineOptions, RequestOptions, SessionOptions};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let checkpoint = Checkpoint::open(std::env::args().nth(1).ok_or("name a model's folder")?)?;
    let (backend, options) = (CudaBackend::new(0)?, SessionOptions::new());
    let model = CudaModel::load(&backend, &checkpoint, |_, _| {})?;

    // Trained heads would come from a file. The model's own guesses that the newest token comes again.
    let weights = vec![heads::own_head(&checkpoint)?; 2];
    let drafter = heads::Heads::new(&backend, &checkpoint, &options, &weights)?;
    let session = CudaModelSession::with_drafter(&model, options, drafter)?;

    let mut engine = Engine::new(session, EngineOptions::new().with_draft_length(2))?;
    engine.submit([1, 2, 3], RequestOptions::new().with_max_tokens(24))?;
    let usage = engine.run()?[0].usage;
    println!("{} of {} drafts accepted", usage.accepted_drafts, usage.drafts);
    Ok(())
}
