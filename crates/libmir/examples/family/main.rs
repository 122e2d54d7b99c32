//! Adds EXAONE 4, a family that the library does not know:
//! `cargo run --release --example family -- MODEL QUESTION`

mod exaone4;

use libmir::{Capacity, Chat, LoadOptions, Model, RequestOverrides, libmir_models};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, source, question] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: family MODEL QUESTION".into());
    };
    let model = Model::load(source, LoadOptions::new().with_family(exaone4::family))?;
    let mut engine = model.engine(Capacity::new())?;
    let settings = RequestOverrides::new().with_max_tokens(256);
    model.submit(&mut engine, &Chat::new().with_message("user", question), &settings)?;
    println!("{}", engine.run()?.remove(0).into_text()?);
    Ok(())
}
