mod groups;
mod properties;
mod requests;
mod scheduling;
mod spans;
mod speculation;
mod text;
mod toy;

use libmir_runtime::{Answer, Engine, EngineOptions, Prompt, RequestOptions};
use toy::{Choice, Toy};

fn engine(page_count: usize, max_sequences: usize, max_rows: usize) -> Engine<Toy> {
    Engine::new(Toy::new(page_count, max_sequences, max_rows), EngineOptions::new()).unwrap()
}

fn up_to(max_tokens: usize) -> RequestOptions {
    RequestOptions::new().with_max_tokens(max_tokens)
}

fn answer(engine: &mut Engine<Toy>, prompt: impl Into<Prompt>, options: RequestOptions) -> Answer {
    engine.submit(prompt, options).unwrap();
    engine.run().unwrap().pop().unwrap()
}

fn greedy(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut history = prompt.to_vec();
    for _ in 0..count {
        history.push(Choice::default().after(&history));
    }
    history.split_off(prompt.len())
}
