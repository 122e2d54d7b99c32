//! Makes an engine's requests for a model's prompts.

use std::num::NonZeroUsize;

use libmir_runtime::RequestOptions;
use libmir_runtime::backend::Bias;

use super::grammar::Outline;
use super::reply::Calls;
use super::{Error, RequestOverrides, Result, Splitter, TextModel, ToolChoice};

impl TextModel {
    /// The options of one answer to `prompt`: all of the model's generation settings with the
    /// caller's laid over them, and a decoder that tells reasoning and calls from the answer.
    ///
    /// A grammar is compiled here, which may take a while.
    pub fn request(&self, prompt: &[u32], overrides: &RequestOverrides) -> Result<RequestOptions> {
        Ok(self.requests(prompt, overrides, NonZeroUsize::MIN)?.swap_remove(0))
    }

    /// The same for `count` answers, each with a seed that is one higher than the last.
    pub fn requests(
        &self,
        prompt: &[u32],
        given: &RequestOverrides,
        count: NonZeroUsize,
    ) -> Result<Vec<RequestOptions>> {
        let (calls, bans) = self.calls(given)?;
        let decoder = self.decoder(prompt, given, calls.clone())?;
        let outline = Outline {
            syntax: self.tokenizer().syntax(),
            state: decoder.state(),
            answer: given.grammar.as_ref(),
            calls: calls.as_ref(),
        };
        let mut overrides = given.clone();
        // A ban on stop tokens would leave a grammar that has ended no token at all.
        let least_tokens =
            if given.ignore_eos { usize::MAX } else { given.min_tokens.unwrap_or(0) };
        let compile = || self.vocabulary.compile(&outline, least_tokens);
        let masker = outline.is_bound().then(compile).transpose()?;
        if masker.is_some() {
            (overrides.ignore_eos, overrides.min_tokens) = (false, Some(0));
        }
        let request = |index| {
            overrides.sampling = given.sampling.for_answer(index);
            let options = self.generation.request(prompt.len(), &overrides)?;
            let mut options = options.with_decoder(decoder.clone()).with_biases(bans.clone());
            let is_single = calls.as_ref().is_some_and(|calls| !calls.toolbox.is_parallel);
            options.max_calls = is_single.then_some(NonZeroUsize::MIN);
            Ok(match masker.clone() {
                Some(masker) => options.with_constraint(masker),
                None => options,
            })
        };
        (0..count.get()).map(request).collect()
    }

    /// The calls that a reply may hold, or else the bans on tokens that would begin one.
    fn calls(&self, given: &RequestOverrides) -> Result<(Option<Calls>, Vec<Bias>)> {
        let Some(toolbox) = given.toolbox.clone() else { return Ok(Default::default()) };
        if toolbox.choice != ToolChoice::None {
            let syntax = self.call_syntax().ok_or(Error::NoCallSyntax)?;
            return Ok((Some(Calls { syntax, toolbox }), Vec::new()));
        }
        let openers = self.call_syntax().into_iter().flat_map(|syntax| syntax.openers);
        let tokens = self.tokenizer().marker_tokens(openers.map(|rule| rule.marker));
        Ok((None, tokens.into_iter().map(|(token, _)| Bias::ban(token)).collect()))
    }

    fn decoder(
        &self,
        prompt: &[u32],
        given: &RequestOverrides,
        calls: Option<Calls>,
    ) -> Result<Splitter> {
        let mut decoder = match given.is_raw {
            true => Splitter::from(self.tokenizer().detokenizer(prompt)?),
            false => self.tokenizer().splitter(prompt)?,
        };
        if let Some(calls) = calls {
            decoder.expect_calls(calls);
        }
        if given.continues_message {
            decoder.continue_answer(prompt)?;
        }
        decoder.spells_controls = given.spells_controls;
        Ok(decoder)
    }
}
