//! Streams an answer from an engine on its own thread:
//! `cargo run --release --example stream -- MODEL QUESTION`

use std::io::{Write, stdout};

use libmir::{
    Capacity, Chat, Delta, EngineHandle, Event, HandleOptions, LoadOptions, Model, RequestOverrides,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, source, question] = &arguments[..] else {
        return Err("usage: stream MODEL QUESTION".into());
    };
    let model = Model::load(source, LoadOptions::new())?;
    // Any thread or task may submit through a clone of the handle, and their requests are batched.
    let (handle, _) = EngineHandle::spawn(model.engine(Capacity::new())?, HandleOptions::new())?;

    let prompt = model.text().encode_chat(&Chat::new().with_message("user", question))?;
    let options = model.text().request(&prompt, &RequestOverrides::new().with_max_tokens(256))?;
    for update in handle.submit(prompt, options)? {
        let event = update?.event;
        for delta in event.deltas() {
            match delta {
                Delta::Answer(text) => print!("{text}"),
                Delta::Reasoning(text) => eprint!("{text}"),
                _ => {}
            }
        }
        stdout().flush()?;
        if let Event::Finished { outcome, .. } = event {
            outcome?;
            println!();
        }
    }
    Ok(())
}
