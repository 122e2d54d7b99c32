use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use libmir_models::Checkpoint;
use libmir_models::text::{Chat, RequestOverrides, TextModel};
use libmir_runtime::backend::Executor;
use libmir_runtime::{Engine, EngineOptions, RequestId};

use crate::capacity::Capacity;
use crate::error::{Error, Result};
use crate::options::LoadOptions;
use crate::session::Session;
use crate::stored::StoredModel;
use crate::weights::Weights;

/// A model on a device, with its tokenizer. Clones, and all engines, share the weights.
#[derive(Clone, Debug)]
pub struct Model {
    text: TextModel,
    weights: Weights,
    speculates: bool,
}

impl Model {
    /// Loads the model in a folder or a GGUF file, or else that of a Hugging Face id, which it
    /// [fetches](crate::locate).
    pub fn load(source: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::load_while(&StoredModel::open(source, options)?, |_| Ok(())).map(|(model, ())| model)
    }

    /// Reads the tokenizer and runs `prepare` while a GPU starts and the weights load, each of which
    /// takes a good part of a second. Where it costs no time, its failure comes before they load.
    pub fn load_while<T: Send, E: From<Error> + Send>(
        stored: &StoredModel,
        prepare: impl FnOnce(&TextModel) -> Result<T, E> + Send,
    ) -> Result<(Self, T), E> {
        thread::scope(|scope| {
            let worker = scope.spawn(|| -> Result<_, E> {
                let text = stored.read_text()?;
                Ok((prepare(&text)?, text))
            });
            let device = stored.open_device()?;
            let load_first = device.gpu().is_some() && !worker.is_finished();
            let loaded = load_first.then(|| stored.load_weights(&device)).transpose()?;
            let (prepared, text) = worker.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            let weights = loaded.map_or_else(|| stored.load_weights(&device), Ok)?;
            Ok((Self::from_parts(stored, text, weights), prepared))
        })
    }

    /// Joins what `stored` has given, and notes the generation settings that are not applied.
    pub fn from_parts(stored: &StoredModel, text: TextModel, weights: Weights) -> Self {
        if let names @ [_, ..] = &text.sampling_defaults().unapplied[..] {
            let names = names.join(" and ");
            stored.observer().note(format_args!("the model's {names} is not applied"));
        }
        Self { text, weights, speculates: stored.speculates() }
    }

    /// An engine that batches requests and caches their prefixes.
    pub fn engine(&self, capacity: Capacity) -> Result<Engine<Session>> {
        Ok(Engine::new(self.session(capacity)?, self.engine_options())?)
    }

    /// Those of [`engine`](Self::engine), which follow the [`Speculation`](crate::Speculation).
    pub fn engine_options(&self) -> EngineOptions {
        EngineOptions::new().with_lookup(self.speculates)
    }

    /// What an engine runs on, for other [`EngineOptions`] or a scheduler of your own.
    pub fn session(&self, capacity: Capacity) -> Result<Session> {
        let options = capacity.fit(&self.weights, self.speculates)?;
        // The tokenizer may be another folder's.
        self.weights.session(options.with_sampled_vocabulary(self.text.tokenizer().vocabulary()))
    }

    /// Queues the reply to a chat, under the model's generation settings and these overrides.
    pub fn submit(
        &self,
        engine: &mut Engine<impl Executor>,
        chat: &Chat,
        overrides: &RequestOverrides,
    ) -> Result<RequestId> {
        let prompt = self.text.encode_chat(chat)?;
        let options = self.text.request(&prompt, &overrides.clone().for_chat(chat)?)?;
        Ok(engine.submit(prompt, options)?)
    }

    /// The tokenizer, the chat template and the generation settings.
    pub fn text(&self) -> &TextModel {
        &self.text
    }

    /// What was loaded.
    pub fn checkpoint(&self) -> &Checkpoint {
        self.weights.checkpoint()
    }

    /// The weights, and their device.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }
}
