//! `mir generate`

mod answer;
mod sampling;

use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use libmir_models::Checkpoint;
use libmir_models::text::{Chat, TextModel};
use libmir_runtime::kv::PageAllocator;
use libmir_runtime::{FinishReason, Generation, GenerationOptions, SessionOptions};

use self::answer::Answer;
use self::sampling::SamplingArgs;
use crate::backend::{Device, DeviceArgs, Model, limits};
use crate::quantize::QuantizeArgs;
use crate::source::{self, Needs, locate};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a Hugging Face id
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    quantize: QuantizeArgs,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The longest answer, in tokens
    #[arg(long, value_name = "N", default_value = "1024")]
    max_tokens: NonZeroUsize,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// The user's message
    prompt: String,
}

/// A checked prompt, with all that its answer needs from the host.
struct Request {
    text: TextModel,
    prompt: Vec<u32>,
    session: SessionOptions,
    generation: GenerationOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let started = Instant::now();
    args.sampling.check()?;
    let folder = locate(&args.model, Needs::Text)?;
    let (device, model, request) = start(args, &folder)?;
    let Request { text, prompt, session: options, generation } = request;
    sampling::note_unapplied(text.sampling_defaults());

    let mut session = model.session(options)?;
    let mut pages = PageAllocator::new(options.page_size, options.page_count)?;
    let mut answer = Answer::new(text.tokenizer(), &prompt, args.raw)?;
    let mut generation = Generation::new(&mut session, &mut pages, &prompt, generation)?;
    let mut arrivals = Vec::new();
    let streamed = generation.by_ref().try_for_each(|token| {
        arrivals.push(Instant::now());
        answer.push(token?)
    });
    streamed.and(answer.finish())?;

    match generation.finish_reason() {
        Some(FinishReason::Length) => note("the answer was cut off by --max-tokens"),
        Some(FinishReason::Context) => note("the answer was cut off: the model's context is full"),
        _ => {}
    }
    note(format_args!("{}: {}", device.name(), speed(started, prompt.len(), &arrivals)));
    Ok(())
}

/// Reads the tokenizer while the device starts and the weights load, each of which takes a good
/// part of a second.
fn start(args: &Args, folder: &Path) -> Result<(Device, Model, Request)> {
    let checkpoint = args.quantize.apply(source::open(folder)?)?;
    thread::scope(|scope| {
        let worker = scope.spawn(|| Request::new(args, folder, &checkpoint));
        let device = args.device.start()?;
        // Where it costs no time, a bad prompt is refused before the weights load.
        let load_first = device.gpu().is_some() && !worker.is_finished();
        let loaded = load_first.then(|| device.load(&checkpoint)).transpose()?;
        let request = worker.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        let model = loaded.map_or_else(|| device.load(&checkpoint), Ok)?;
        Ok((device, model, request))
    })
}

impl Request {
    fn new(args: &Args, folder: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        let text = TextModel::open(folder)?;
        let prompt = encode(args, &text)?;

        // The pool holds this answer, not the model's whole context.
        let max_tokens = args.max_tokens.get();
        let context = prompt.len().saturating_add(max_tokens).min(checkpoint.spec().max_context);
        let defaults = SessionOptions::new();
        let session = defaults
            .with_capacity(1, context)
            .with_max_rows(prompt.len().clamp(1, defaults.max_rows))
            .with_sampled_vocabulary(text.tokenizer().vocabulary());
        limits(checkpoint, &session)?.check_tokens(&prompt)?;

        let generation = GenerationOptions::new(max_tokens)
            .with_sampling(args.sampling.over(text.sampling_defaults())?)
            .with_stop_tokens(text.stop_tokens());
        Ok(Self { text, prompt, session, generation })
    }
}

fn encode(args: &Args, text: &TextModel) -> Result<Vec<u32>> {
    if args.raw {
        return Ok(text.tokenizer().encode(&args.prompt)?);
    }
    ensure!(text.has_chat_template(), "the model has no chat template: use --raw to continue text");
    let chat = match &args.system {
        Some(system) => Chat::new().with_message("system", system),
        None => Chat::new(),
    };
    Ok(text.encode_chat(&chat.with_message("user", &args.prompt))?)
}

fn speed(started: Instant, prompt_tokens: usize, arrivals: &[Instant]) -> String {
    let mut report = format!("{prompt_tokens} prompt tokens, {} generated", arrivals.len());
    if let Some(&first) = arrivals.first() {
        report += &format!(", first token {:.2} s after start", (first - started).as_secs_f64());
    }
    if let [first, .., last] = *arrivals {
        let rate = (arrivals.len() - 1) as f64 / (last - first).as_secs_f64();
        report += &format!(", then {rate:.1} tokens/s");
    }
    report
}
