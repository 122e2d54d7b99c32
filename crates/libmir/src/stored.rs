use std::path::{Path, PathBuf};

use libmir_models::Checkpoint;
use libmir_models::text::TextModel;
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::Limits;

use crate::device::Device;
use crate::drafter::{add_drafter, fit_drafter};
use crate::error::Result;
use crate::needs::Needs;
use crate::options::{LoadOptions, Vision};
use crate::progress::{Observer, Progress};
use crate::source::locate;
use crate::speculation::Speculation;
use crate::weights::Weights;

/// A model whose files are found and checked, and which is on no device yet. Input can be refused
/// against it before the weights load.
#[derive(Clone, Debug)]
pub struct StoredModel {
    folder: PathBuf,
    checkpoint: Checkpoint,
    speculation: Speculation,
    options: LoadOptions,
}

impl StoredModel {
    /// Finds or fetches a model, and applies the options' quantization, vision and speculation.
    pub fn open(source: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::open_for(source.as_ref(), options.text_folder.is_none(), options)
    }

    /// Like [`open`](Self::open), for a caller that has token ids: no tokenizer is fetched.
    pub fn open_without_text(source: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::open_for(source.as_ref(), false, options)
    }

    /// The model's folder or GGUF file, which for a Hugging Face id is in the cache.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What will be loaded.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The limits that a session with these options will have.
    pub fn limits(&self, options: &SessionOptions) -> Result<Limits> {
        Ok(*self.checkpoint.plan(options)?.limits())
    }

    /// Reads the tokenizer, the chat template and the generation settings.
    pub fn read_text(&self) -> Result<TextModel> {
        let LoadOptions { text_folder, chat_template, template_variables, call_syntax, .. } =
            &self.options;
        let mut text = TextModel::open(text_folder.as_ref().unwrap_or(&self.folder))?;
        if let Some(path) = chat_template {
            text = text.with_chat_template(path)?;
        }
        if let Some(syntax) = call_syntax {
            text = text.with_call_syntax(syntax);
        }
        Ok(text.with_variables(template_variables.clone()))
    }

    /// Opens the device that the options choose.
    pub fn open_device(&self) -> Result<Device> {
        Device::open(self.options.device, self.options.kernels)
    }

    /// Loads the weights alone.
    pub fn load_weights(&self, device: &Device) -> Result<Weights> {
        if let Device::Cpu { reason: Some(reason) } = device {
            self.observer().note(format_args!("using the CPU: {reason}"));
        }
        let progress = |done, total| self.observer().tell(Progress::Weights { done, total });
        let checkpoint = match device.gpu() {
            Some(gpu) => {
                &fit_drafter(self.checkpoint.clone(), &self.speculation, gpu, self.observer())?
            }
            None => &self.checkpoint,
        };
        Weights::load(device, checkpoint, progress)
    }

    pub(crate) fn observer(&self) -> &Observer {
        &self.options.observer
    }

    pub(crate) fn speculates(&self) -> bool {
        self.speculation != Speculation::Off
    }

    fn open_for(source: &Path, text: bool, options: LoadOptions) -> Result<Self> {
        let usual = || if options.device.is_gpu() { Speculation::Auto } else { Speculation::Off };
        let speculation = options.speculation.clone().unwrap_or_else(usual);
        let folder = locate(source, Needs { weights: !options.random_weights, text }, &options)?;
        let checkpoint = add_tower(read_checkpoint(&folder, &options)?, &options)?;
        let checkpoint = add_drafter(checkpoint, &speculation, &options)?;
        Ok(Self { folder, checkpoint, speculation, options })
    }
}

fn read_checkpoint(folder: &Path, options: &LoadOptions) -> Result<Checkpoint> {
    let mut checkpoint = match options.random_weights {
        true => Checkpoint::random_as(folder, options.family, 0)?,
        false => Checkpoint::open_as(folder, options.family)?,
    };
    if options.bf16_activations {
        checkpoint = checkpoint.with_bf16_activations();
    }
    if let ignored @ [first, ..] = &checkpoint.ignored_tensors()[..] {
        let count = ignored.len();
        let note = format!("the settings leave {count} stored tensors unused, such as `{first}`");
        options.observer.note(note);
    }
    let Some(format) = options.quantization else { return Ok(checkpoint) };
    let checkpoint = checkpoint.quantize(format)?;
    checkpoint.quantization_notes().iter().for_each(|note| options.observer.note(note));
    Ok(checkpoint)
}

fn add_tower(checkpoint: Checkpoint, options: &LoadOptions) -> Result<Checkpoint> {
    Ok(match options.vision {
        Vision::Off => checkpoint,
        Vision::Required => checkpoint.with_vision()?,
        Vision::IfUsable => checkpoint.clone().with_vision().unwrap_or_else(|error| {
            if !matches!(error, libmir_models::Error::NoVision { .. }) {
                options.observer.note(format_args!("images will be refused: {error}"));
            }
            checkpoint
        }),
    })
}
