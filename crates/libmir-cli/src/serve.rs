//! `mir serve`

use std::net::ToSocketAddrs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use libmir_models::Checkpoint;
use libmir_models::images::ImageProcessor;
use libmir_models::text::{SamplingOverrides, TextModel};
use libmir_runtime::backend::{Executor, Limits};
use libmir_runtime::{Engine, EngineOptions, SessionOptions};
use libmir_server::{Server, ServerOptions};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::backend::{Device, DeviceArgs};
use crate::pool::PoolArgs;
use crate::quantize::QuantizeArgs;
use crate::sampling::note_unapplied;
use crate::session::{Session, SessionArgs};
use crate::source::{self, Needs, locate};
use crate::terminal::note;

/// They only move bytes. More of them would cost the engine's thread more wake-ups.
const NETWORK_THREADS: usize = 2;

/// Connections that the kernel holds until they are accepted.
const LISTEN_BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a Hugging Face id
    #[arg(long)]
    model: PathBuf,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on, or 0 for any free one
    #[arg(long, default_value = "8000")]
    port: u16,
    /// The model's name in the API [default: --model as it is written]
    #[arg(long)]
    name: Option<String>,
    /// What requests to /v1 must bear as `Authorization: Bearer KEY`
    #[arg(long, value_name = "KEY", env = "MIR_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    quantize: QuantizeArgs,
    /// Use random weights, so that config.json and a tokenizer are enough
    #[arg(long)]
    random_weights: bool,
    /// Take the tokenizer, chat template and sampling settings from this folder
    #[arg(long, value_name = "FOLDER")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    pool: PoolArgs,
    /// The most tokens of a prompt and its answer [default: the model's]
    #[arg(long, value_name = "N")]
    max_context: Option<NonZeroUsize>,
    /// The most new tokens in a step. Fewer shorten the pause that a prompt causes other requests
    #[arg(long, value_name = "N", default_value_t = SessionOptions::new().max_rows)]
    max_step_tokens: usize,
    /// The requests that may wait beside a full batch. Further ones get 429
    #[arg(long, value_name = "N", default_value_t = ServerOptions::new().max_queue)]
    max_queue: usize,
    /// The largest request body, as in 512KiB. A larger one gets 413
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    #[arg(value_parser = |size: &str| parse_size::parse_size(size))]
    max_body: u64,
    /// Load no vision tower, and refuse images
    #[arg(long)]
    no_images: bool,
    /// Let no request reuse the KV pages of another
    #[arg(long)]
    no_prefix_cache: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (host, port) = (&args.host, args.port);
    let cannot_listen = || format!("cannot listen on {host}:{port}");
    let socket = bind(host, port).with_context(cannot_listen)?;
    let server = load(args)?;
    let runtime =
        Builder::new_multi_thread().worker_threads(NETWORK_THREADS).enable_all().build()?;
    let outcome = runtime.block_on(async {
        serve(server, socket.listen(LISTEN_BACKLOG).with_context(cannot_listen)?).await
    });
    runtime.shutdown_background();
    outcome
}

/// A taken port shows before the weights load. But until they have, connections are refused, so
/// that a router tries another replica.
fn bind(host: &str, port: u16) -> Result<TcpSocket> {
    let address = (host, port).to_socket_addrs()?.next().context("the host has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn load(args: &Args) -> Result<Server<Session>> {
    let needs = if args.tokenizer.is_some() { Needs::Weights } else { Needs::Text };
    let folder = locate(&args.model, if args.random_weights { Needs::Config } else { needs })?;
    let checkpoint = open_checkpoint(args, &folder)?;
    let text = open_text(args.tokenizer.as_ref().unwrap_or(&folder))?;
    let device = args.device.start()?;
    let engine = start_engine(args, &device, &checkpoint, &text)?;

    let mut options =
        ServerOptions::new().with_max_queue(args.max_queue).with_max_body_bytes(args.max_body as _);
    options.api_key = args.api_key.clone();
    let name = args.name.clone().unwrap_or_else(|| args.model.display().to_string());
    let mut server = Server::new(name, text, engine, options);
    if checkpoint.vision().is_some() {
        server = server.with_images(ImageProcessor::new(&checkpoint)?);
    }
    Ok(match device {
        Device::Gpu(gpu) => server.with_device_memory(move || Some(gpu.memory_use().ok()?.driver)),
        Device::Cpu { .. } => server,
    })
}

/// A vision tower that cannot be used does not keep the model from serving text.
fn open_checkpoint(args: &Args, folder: &Path) -> Result<Checkpoint> {
    let stored =
        if args.random_weights { Checkpoint::random(folder, 0) } else { source::open(folder) };
    let checkpoint = args.quantize.apply(stored?)?;
    if !args.no_images {
        match checkpoint.clone().with_vision() {
            Ok(with_tower) => return Ok(with_tower),
            Err(libmir_models::Error::NoVision { .. }) => {}
            Err(error) => note(format_args!("images will be refused: {error}")),
        }
    }
    Ok(checkpoint)
}

/// Refuses sampling settings that would fail every request.
fn open_text(folder: &Path) -> Result<TextModel> {
    let text = TextModel::open(folder).map_err(|error| anyhow!("{error} (see --tokenizer)"))?;
    let (none, defaults) = (SamplingOverrides::default(), text.sampling_defaults());
    none.sampling(defaults).and(none.penalties(defaults)).context("in the model's settings")?;
    note_unapplied(defaults);
    Ok(text)
}

fn start_engine(
    args: &Args,
    device: &Device,
    checkpoint: &Checkpoint,
    text: &TextModel,
) -> Result<Engine<Session>> {
    let longest = checkpoint.spec().max_context;
    let context = args.max_context.map_or(longest, NonZeroUsize::get);
    ensure!(context <= longest, "--max-context is {context}, but the model's context is {longest}");
    // An image runs in one step.
    let least = checkpoint.vision().map_or(1, |tower| tower.max_tokens);
    ensure!(args.max_step_tokens >= least, "--max-step-tokens must be at least {least}");
    let options = (args.session.options())
        .with_max_context(context)
        .with_max_rows(args.max_step_tokens)
        .with_sampled_vocabulary(text.tokenizer().vocabulary());

    let (model, load) = device.load(checkpoint)?;
    let options = args.pool.fill(&model, options)?;
    // With no context longer than the pool, a large `max_tokens` is cut off and not refused.
    let context = context.min(options.page_count * options.page_size);
    let mut session = model.session(options.with_max_context(context))?;
    session.warm_up()?;
    let Limits { page_count, page_size, max_sequences, .. } = session.limits();
    note(load);
    note(format_args!(
        "{}: {page_count} KV pages of {page_size} tokens, a context of {context}, \
         {max_sequences} requests at once",
        device.name()
    ));
    Ok(Engine::new(session, EngineOptions::new().with_prefix_cache(!args.no_prefix_cache))?)
}

/// The first SIGTERM or SIGINT lets requests finish, and the second does not.
async fn serve(server: Server<Session>, listener: TcpListener) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut next_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    note(format_args!("listening on http://{}", listener.local_addr()?));
    let (stop, stopped) = oneshot::channel();
    let signals = pin!(async {
        next_signal().await;
        note("finishing the running requests; another signal ends them");
        let _ = stop.send(());
        next_signal().await;
    });
    tokio::select! {
        outcome = server.serve(listener, async { drop(stopped.await) }) => Ok(outcome?),
        () = signals => bail!("stopped before the running requests had finished"),
    }
}
