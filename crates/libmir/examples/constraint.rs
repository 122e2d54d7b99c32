//! Makes a model answer with one of some choices:
//! `cargo run --release --example constraint -- MODEL "Is the sky blue?" Yes No`

use libmir::libmir_runtime::backend::{Executor, TokenMask};
use libmir::libmir_runtime::{CallbackError, Constraint};
use libmir::{Capacity, Chat, LoadOptions, Model, RequestOverrides};

struct OneOf {
    /// The tokens that are left of each choice that is still possible. Each ends with a stop token.
    choices: Vec<Vec<u32>>,
    mask: TokenMask,
}

impl OneOf {
    fn new(choices: Vec<Vec<u32>>, vocabulary: usize) -> Self {
        let mut mask = TokenMask::none(vocabulary);
        choices.iter().for_each(|choice| mask.allow(choice[0]));
        Self { choices, mask }
    }
}

impl Constraint for OneOf {
    fn allowed(&self) -> &TokenMask {
        &self.mask
    }

    fn advance(&mut self, token: u32) -> Result<(), CallbackError> {
        let rests = self.choices.iter().filter_map(|choice| choice.strip_prefix(&[token]));
        *self = Self::new(rests.map(Vec::from).collect(), self.mask.vocabulary());
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, source, question, choices @ ..] = &arguments[..] else {
        return Err("usage: constraint MODEL QUESTION CHOICE...".into());
    };
    let model = Model::load(source, LoadOptions::new())?;
    let (mut engine, text) = (model.engine(Capacity::new())?, model.text());

    let stop = *text.stop_tokens().first().ok_or("the model has no stop token")?;
    let mut spellings = Vec::new();
    for choice in choices {
        spellings
            .push([text.tokenizer().encode_without_added_tokens(choice)?, vec![stop]].concat());
    }
    let one_of = OneOf::new(spellings, engine.executor().limits().sampled_vocabulary);

    let prompt = text.encode_chat(&Chat::new().with_message("user", question))?;
    let options = text.request(&prompt, &RequestOverrides::new())?.with_constraint(one_of);
    engine.submit(prompt, options)?;
    println!("{}", engine.run()?.remove(0).into_text()?);
    Ok(())
}
