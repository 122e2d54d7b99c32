//! A decode loop of one's own: `cargo run --release --example decode_loop -- MODEL_FOLDER`
//!
//! The caller hands out the KV pages. Each token stays on the device as the next step's input.

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_runtime::backend::{Sampling, SamplingLogits};
use libmir_cuda::libmir_runtime::kv::{BlockTable, PageAllocator};
use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};

const PROMPT: [u32; 3] = [1, 2, 3];
const NEW_TOKENS: usize = 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: decode_loop MODEL_FOLDER")?;
    let backend = CudaBackend::new(0)?;
    let model = CudaModel::load(&backend, &Checkpoint::open(folder)?, |_, _| {})?;
    let options = SessionOptions::new().with_capacity(1, PROMPT.len() + NEW_TOKENS);
    let mut session = CudaModelSession::new(&model, options)?;
    let mut pages = PageAllocator::new(options.page_size, options.page_count)?;

    let (temperature, top_k, top_p, seed) = (0.8, 40, 0.95, 7);
    let sampling = SamplingLogits::Sample(Sampling::new(temperature, top_k, top_p, seed)?);
    let (id, mut table) = (Uuid::new_v4(), BlockTable::new());

    // A table counts the tokens of the step that is about to run.
    pages.grow(&mut table, PROMPT.len())?;
    session.prefill(id, &PROMPT, &table, sampling)?;
    let mut tokens = backend.stream().read(session.sampled())?;
    while tokens.len() < NEW_TOKENS {
        pages.grow(&mut table, 1)?;
        session.decode_sampled_for_sampling(id, &table, sampling)?;
        tokens.extend(backend.stream().read(session.sampled())?);
    }
    println!("{tokens:?}, in pages {:?}", table.pages());
    Ok(pages.release(&mut table)?)
}
