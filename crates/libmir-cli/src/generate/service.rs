//! A loaded model, with the flags that apply to each of its requests.

use std::panic::resume_unwind;
use std::thread;

use anyhow::Result;
use libmir_models::text::{Reasoning, TextModel};
use libmir_runtime::{Engine, EngineOptions, RequestId};

use super::Args;
use super::prompt::{Encoder, Prompt};
use crate::backend::{Device, Load, Model};
use crate::pool::Demand;
use crate::sampling::note_unapplied;
use crate::session::{Session, limits};
use crate::source::{self, Needs, locate};
use crate::terminal::note;

pub struct Service<'a> {
    args: &'a Args,
    text: TextModel,
    device: Device,
    model: Model,
    load: Load,
    max_context: usize,
}

impl<'a> Service<'a> {
    /// Reads the tokenizer and runs `encode` while the device starts and the weights load, each of
    /// which takes a good part of a second.
    pub fn start<T: Send>(
        args: &'a Args,
        encode: impl FnOnce(&Encoder) -> Result<T> + Send,
    ) -> Result<(Self, T)> {
        let folder = locate(&args.model, Needs::Text)?;
        let checkpoint = args.images.apply(args.quantize.apply(source::open(&folder)?)?)?;
        let max_context = checkpoint.spec().max_context;
        let limits = limits(&checkpoint, &args.session.options().with_max_context(max_context))?;
        thread::scope(|scope| {
            let worker = scope.spawn(|| -> Result<_> {
                let text = TextModel::open(&folder)?;
                args.sampling.over(text.sampling_defaults())?;
                let encoded =
                    encode(&Encoder { args, text: &text, checkpoint: &checkpoint, limits })?;
                Ok((text, encoded))
            });
            let device = args.device.start()?;
            // Where it costs no time, a bad prompt is refused before the weights load.
            let load_first = device.gpu().is_some() && !worker.is_finished();
            let loaded = load_first.then(|| device.load(&checkpoint)).transpose()?;
            let (text, encoded) = worker.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            let (model, load) = loaded.map_or_else(|| device.load(&checkpoint), Ok)?;
            Ok((Self { args, text, device, model, load, max_context }, encoded))
        })
    }

    /// An engine whose pool holds these prompts' answers, not the model's whole context.
    pub fn engine<'p>(
        &self,
        prompts: impl IntoIterator<Item = &'p Prompt>,
    ) -> Result<Engine<Session>> {
        let Args { session, pool, max_tokens, .. } = self.args;
        let demand = |Prompt { tokens, .. }: &Prompt| Demand {
            prompt: tokens.len(),
            total: tokens.len().saturating_add(max_tokens.get()).min(self.max_context),
        };
        let options = session.options().with_sampled_vocabulary(self.text.tokenizer().vocabulary());
        let options = pool.size(&self.model, options, prompts.into_iter().map(demand).collect())?;
        Ok(Engine::new(self.model.session(options)?, EngineOptions::new())?)
    }

    pub fn submit(
        &self,
        engine: &mut Engine<Session>,
        prompt: Prompt,
    ) -> Result<(RequestId, Reasoning)> {
        let Args { sampling, max_tokens, stop, logprobs, .. } = self.args;
        let (decoder, reasoning) = prompt.splitter(self.text.tokenizer())?.into_decoder();
        let mut options = (sampling.over(self.text.sampling_defaults())?)
            .request(max_tokens.get())
            .with_stop_tokens(self.text.stop_tokens())
            .with_stop_strings(stop)
            .with_decoder(decoder);
        options.log_probabilities = *logprobs;
        let mut request = libmir_runtime::Prompt::from(prompt.tokens);
        request.spans = prompt.spans;
        Ok((engine.submit(request, options)?, reasoning))
    }

    /// Ends a run with its figures.
    pub fn report(&self, speed: &str) {
        note_unapplied(self.text.sampling_defaults());
        note(self.load);
        note(format_args!("{}: {speed}", self.device.name()));
    }
}
