//! Answers questions in one batch: `cargo run --release --example generate -- MODEL QUESTION...`

use libmir::{Capacity, Chat, LoadOptions, Model, RequestOverrides};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let source = arguments.next().ok_or("usage: generate MODEL QUESTION...")?;
    let model = Model::load(source, LoadOptions::new())?;
    let mut engine = model.engine(Capacity::new())?;

    let settings = RequestOverrides::new().with_max_tokens(256);
    for question in arguments {
        model.submit(&mut engine, &Chat::new().with_message("user", &question), &settings)?;
    }
    for answer in engine.run()? {
        println!("{}", answer.into_text()?);
    }
    Ok(())
}
