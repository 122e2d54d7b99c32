//! Answers a question on the GPU, or on the CPU where there is none, with the back ends alone.

use std::error::Error;

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_models::text::{Chat, TextModel};
use libmir_cuda::libmir_runtime::backend::Executor;
use libmir_cuda::libmir_runtime::{Engine, EngineOptions, RequestOptions, SessionOptions};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: outside MODEL_FOLDER")?;
    let (text, checkpoint) = (TextModel::open(&folder)?, Checkpoint::open(&folder)?);
    let options = SessionOptions::new().with_sampled_vocabulary(text.tokenizer().vocabulary());
    if let Ok(gpu) = CudaBackend::new(0) {
        let model = CudaModel::load(&gpu, &checkpoint, |_, _| {})?;
        answer(CudaModelSession::new(&model, options)?, &text)
    } else {
        let model = ReferenceModel::load(&checkpoint, |_, _| {})?;
        answer(ReferenceSession::new(&model, options)?, &text)
    }
}

fn answer(session: impl Executor, text: &TextModel) -> Result<(), Box<dyn Error>> {
    let mut engine = Engine::new(session, EngineOptions::new())?;
    let prompt = text.encode_chat(&Chat::new().with_message("user", "Hello"))?;
    let request = RequestOptions::new().with_max_tokens(4).with_stop_tokens(text.stop_tokens());
    engine.submit(prompt, request)?;
    let answer = engine.run()?.remove(0);
    answer.outcome?;
    println!("{}", text.tokenizer().decode(&answer.tokens)?);
    Ok(())
}
