//! `mir serve`

mod clients;
mod log;

use std::net::ToSocketAddrs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libmir::{Capacity, Model, Session, StoredModel, Vision};
use libmir_models::Adapter;
use libmir_models::images::ImageProcessor;
use libmir_runtime::Engine;
use libmir_runtime::backend::{Executor, Limits};
use libmir_server::Server;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use self::clients::ClientArgs;
use crate::flags::{ModelArgs, PoolArgs, SessionArgs, SpeculationArgs, TemplateArgs};
use crate::follow;
use crate::gpu::used_memory;
use crate::load::Load;
use crate::terminal::note;

/// They only move bytes. More of them would cost the engine's thread more wake-ups.
const NETWORK_THREADS: usize = 2;

/// Connections that the kernel holds until they are accepted.
const LISTEN_BACKLOG: u32 = 4096;

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.required(false).default_value(".").hide_default_value(true)))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The model, in the place of --model
    #[arg(value_name = "MODEL", conflicts_with = "model", required_unless_present = "model")]
    named: Option<PathBuf>,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on, or 0 for any free one
    #[arg(long, default_value = "8000")]
    port: u16,
    /// The model's name in the API [default: the model as it is written]
    #[arg(long)]
    name: Option<String>,
    /// Serve the LoRA adapter in a PEFT folder as the model NAME. May be repeated
    #[arg(long, value_name = "NAME=FOLDER", value_parser = parse_adapter)]
    lora: Vec<(String, PathBuf)>,
    /// Use random weights, so that config.json and a tokenizer are enough
    #[arg(long)]
    random_weights: bool,
    /// Take the tokenizer, chat template and sampling settings from this folder
    #[arg(long, value_name = "FOLDER")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    pool: PoolArgs,
    /// The most tokens of a prompt and its answer [default: the model's]
    #[arg(long, value_name = "N")]
    max_context: Option<NonZeroUsize>,
    /// The most new tokens in a step. Fewer shorten the pause that a prompt causes other requests.
    /// The default shrinks where memory is short [default: 8192]
    #[arg(long, value_name = "N")]
    max_step_tokens: Option<usize>,
    #[command(flatten)]
    clients: ClientArgs,
    /// Load no vision tower, and refuse images
    #[arg(long)]
    no_images: bool,
    /// Let no request reuse the KV pages of another
    #[arg(long)]
    no_prefix_cache: bool,
}

impl Args {
    fn source(&self) -> &Path {
        self.named.as_ref().unwrap_or(&self.model.source)
    }

    fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.source().display().to_string())
    }
}

fn parse_adapter(text: &str) -> Result<(String, PathBuf)> {
    let parts =
        text.split_once('=').filter(|(name, folder)| !name.is_empty() && !folder.is_empty());
    let (name, folder) = parts.context("expected a name, `=` and a folder")?;
    Ok((name.into(), folder.into()))
}

pub fn run(args: &Args) -> Result<()> {
    follow::if_asked(&args.model, || open(args));
    let (host, port) = (&args.host, args.port);
    let cannot_listen = || format!("cannot listen on {host}:{port}");
    let socket = bind(host, port).with_context(cannot_listen)?;
    let (server, _log) = (load(args)?, log::start());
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
    let stored = open(args)?;
    let mut capacity = args.pool.capacity(&args.session);
    capacity.max_step_tokens = args.max_step_tokens;
    capacity.max_context = args.max_context.map(NonZeroUsize::get);
    capacity.check(stored.checkpoint())?;
    let text = stored.read_text().map_err(|error| anyhow!("{error} (see --tokenizer)"))?;
    text.check_chat_templates()?;
    let model = Model::from_parts(&stored, text, stored.load_weights(&stored.open_device()?)?);
    let (engine, checkpoint) = (start_engine(args, &model, capacity)?, model.checkpoint());

    let mut server = Server::new(args.name(), model.text().clone(), engine, args.clients.options())
        .with_adapters(checkpoint.adapters().iter().map(Adapter::name));
    if checkpoint.vision().is_some() {
        server = server.with_images(ImageProcessor::new(checkpoint)?);
    }
    Ok(match model.weights().device().gpu().cloned() {
        Some(gpu) => server.with_device_memory(move || used_memory(&gpu).ok()),
        None => server,
    })
}

fn open(args: &Args) -> Result<StoredModel> {
    let vision = if args.no_images { Vision::Off } else { Vision::IfUsable };
    let mut options = args.template.apply(args.model.options()).with_vision(vision);
    (options.random_weights, options.text_folder) = (args.random_weights, args.tokenizer.clone());
    for (name, folder) in &args.lora {
        ensure!(*name != args.name(), "--lora gives an adapter the model's own name, `{name}`");
        options = options.with_adapter(name, folder);
    }
    Ok(StoredModel::open(args.source(), args.speculation.apply(options))?)
}

fn start_engine(args: &Args, model: &Model, capacity: Capacity) -> Result<Engine<Session>> {
    let mut session = model.session(capacity)?;
    session.warm_up()?;
    let Limits { page_count, page_size, max_context, max_sequences, .. } = session.limits();
    note(Load::of(model.checkpoint(), model.weights()));
    note(format_args!(
        "{}: {page_count} KV pages of {page_size} tokens, a context of {max_context}, \
         {max_sequences} requests at once",
        model.weights().device().name()
    ));
    Ok(Engine::new(session, model.engine_options().with_prefix_cache(!args.no_prefix_cache))?)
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
        let _ = stop.send(());
        // Standard error may be full, and must not hold up the end.
        thread::spawn(|| note("finishing the running requests; another signal ends them"));
        next_signal().await;
    });
    tokio::select! {
        outcome = server.serve(listener, async { drop(stopped.await) }) => Ok(outcome?),
        () = signals => bail!("stopped before the running requests had finished"),
    }
}
