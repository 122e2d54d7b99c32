//! Finds a model's folder, and downloads it from the Hugging Face Hub if need be.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::ProgressBar;
use libmir_models::{Checkpoint, text};
use serde::Deserialize;

use crate::terminal::{note, progress_bar};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files that a command needs. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    Config,
    Weights,
    Text,
}

/// The folder of `model`, which is a path or a Hugging Face id.
pub fn locate(model: &Path, needs: Needs) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.into());
    }
    let name = model.display();
    ensure!(!model.exists(), "{name} is a file: --model takes the folder that holds {CONFIG}");
    let Some(repository) = model.to_str().and_then(Repository::parse) else {
        bail!("there is no folder {name}, and a Hugging Face id looks like owner/name");
    };
    if let Some(folder) = repository.cached(needs) {
        return Ok(folder);
    }
    repository.download(needs)
}

/// Opens a folder's checkpoint, and says if its configuration leaves stored tensors unused.
pub fn open(folder: impl AsRef<Path>) -> libmir_models::Result<Checkpoint> {
    let checkpoint = Checkpoint::open(folder)?;
    if let ignored @ [first, ..] = &checkpoint.ignored_tensors()[..] {
        let count = ignored.len();
        note(format!("config.json leaves {count} stored tensors unused, such as `{first}`"));
    }
    Ok(checkpoint)
}

struct Repository<'a> {
    owner: &'a str,
    name: &'a str,
}

impl<'a> Repository<'a> {
    fn parse(id: &'a str) -> Option<Self> {
        let is_part = |part: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !part.is_empty() && !part.starts_with(['.', '-']) && part.chars().all(allowed)
        };
        let (owner, name) = id.split_once('/')?;
        (is_part(owner) && is_part(name)).then_some(Self { owner, name })
    }

    /// The snapshot in the Hub's cache, if it has all that is needed. No client is started, since
    /// that takes time and wants TLS certificates.
    fn cached(&self, needs: Needs) -> Option<PathBuf> {
        let Self { owner, name } = self;
        let root = hf_hub::resolve_cache_dir().join(format!("models--{owner}--{name}"));
        let commit = fs::read_to_string(root.join("refs/main")).ok()?;
        let folder = root.join("snapshots").join(commit.trim());
        let files = required_files(&folder, needs).ok()?;
        files.iter().all(|file| folder.join(file).exists()).then_some(folder)
    }

    fn download(&self, needs: Needs) -> Result<PathBuf> {
        let Self { owner, name } = self;
        let repository = HFClientSync::new()?.model(*owner, *name);
        let fetch = |file: &str, commit: Option<&str>| -> Result<PathBuf> {
            let detail = "{decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}";
            let bar = progress_bar(format!("downloading {file}"), detail)?;
            let request = repository.download_file().filename(file).maybe_revision(commit);
            let path = request.progress(Progress::new(DownloadBar(bar.clone()))).send();
            bar.finish_and_clear();
            path.with_context(|| format!("cannot download {file}"))
        };

        let config = fetch(CONFIG, None).with_context(|| {
            format!("there is no folder {owner}/{name}, nor such a model on Hugging Face in reach")
        })?;
        let folder = config.parent().context("the cache has no snapshot folder")?;

        // All files come from one commit. The optional ones come first, so that a snapshot with all
        // the required ones is complete.
        let commit = folder.file_name().and_then(|commit| commit.to_str());
        for file in optional_files(needs) {
            match fetch(file, commit) {
                Err(error) if !is_absent(&error) => return Err(error),
                _ => {}
            }
        }
        // An unsupported model is refused before its weights are fetched.
        Checkpoint::random(folder, 0)?;
        for file in required_files(folder, needs)? {
            fetch(&file, commit)?;
        }
        Ok(folder.into())
    }
}

fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(HFError::EntryNotFound { .. }))
}

fn optional_files(needs: Needs) -> Vec<&'static str> {
    let mut files = Checkpoint::OPTIONAL_FILES.to_vec();
    if needs >= Needs::Weights {
        files.push(INDEX);
    }
    if needs >= Needs::Text {
        files.extend(text::OPTIONAL_FILES);
    }
    files
}

fn required_files(folder: &Path, needs: Needs) -> Result<Vec<String>> {
    let mut files = vec![CONFIG.into()];
    if needs >= Needs::Text {
        files.extend([text::TOKENIZER_CONFIG_FILE, text::TOKENIZER_FILE].map(String::from));
    }
    if needs >= Needs::Weights {
        files.extend(weight_files(&folder.join(INDEX))?);
    }
    Ok(files)
}

/// The shards that the index names, or else the single file. A repository may hold other copies.
fn weight_files(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if !index.exists() {
        return Ok([WEIGHTS.into()].into());
    }
    let text = fs::read_to_string(index).with_context(|| format!("cannot read {INDEX}"))?;
    let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{INDEX} is malformed"))?;
    let files: BTreeSet<_> = index.weight_map.into_values().collect();
    for file in &files {
        let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "{INDEX} names `{file}`, which is outside the model's folder");
    }
    Ok(files)
}

struct DownloadBar(ProgressBar);

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => {}
        }
    }
}
