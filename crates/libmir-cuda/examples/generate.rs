//! Answers a question: `cargo run --release --example generate -- MODEL_FOLDER "Why is the sky blue?"`

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_models::text::{Chat, TextModel};
use libmir_cuda::libmir_runtime::{Engine, EngineOptions, RequestOptions, SessionOptions};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, folder, question] = &arguments[..] else {
        return Err("usage: generate MODEL_FOLDER QUESTION".into());
    };
    let text = TextModel::open(folder)?;
    let model = CudaModel::load(&CudaBackend::new(0)?, &Checkpoint::open(folder)?, |_, _| {})?;
    let options = SessionOptions::new().with_sampled_vocabulary(text.tokenizer().vocabulary());
    let mut engine = Engine::new(CudaModelSession::new(&model, options)?, EngineOptions::new())?;

    let prompt = text.encode_chat(&Chat::new().with_message("user", question))?;
    engine.submit(prompt, RequestOptions::new().with_stop_tokens(text.stop_tokens()))?;
    for answer in engine.run()? {
        answer.outcome?;
        println!("{}", text.tokenizer().decode(&answer.tokens)?);
    }
    Ok(())
}
