use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libmir::{FileStage, Hub, LoadOptions, Needs, Progress, Result, locate};
use tempfile::TempDir;

use crate::mock::{Files, Mock, etag, files_of};

pub const ID: &str = "tiny/model";
pub const CONFIG: &str = "config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHTS: &str = "model.safetensors";
/// What the chat model is made of.
pub const FILES: [&str; 6] = [
    TEMPLATE,
    CONFIG,
    "generation_config.json",
    WEIGHTS,
    "tokenizer.json",
    "tokenizer_config.json",
];

pub fn chat_model() -> Files {
    files_of("../../fixtures/text/byte-level")
}

pub fn with(mut files: Files, file: &str, content: impl Into<Vec<u8>>) -> Files {
    files.insert(file.into(), content.into());
    files
}

/// A file of the right size, whose end never arrived.
pub fn zeroed(content: &[u8]) -> Vec<u8> {
    let mut content = content.to_vec();
    let half = content.len() / 2;
    content[half..].fill(0);
    content
}

#[derive(Default)]
pub struct Heard {
    pub notes: Vec<String>,
    pub hashed: BTreeSet<String>,
}

/// A Hub, and an empty cache.
pub struct Scene {
    pub mock: Mock,
    pub cache: TempDir,
    heard: Arc<Mutex<Heard>>,
}

impl Scene {
    pub fn new(files: Files) -> Self {
        Self { mock: Mock::serve(files), cache: TempDir::new().unwrap(), heard: Arc::default() }
    }

    pub fn hub(&self) -> Hub {
        Hub::new(&self.mock.endpoint, self.cache.path()).with_first_pause(Duration::ZERO)
    }

    pub fn options(&self) -> LoadOptions {
        let heard = Arc::clone(&self.heard);
        LoadOptions::new().with_hub(self.hub()).with_progress(move |progress| match progress {
            Progress::Note(note) => heard.lock().unwrap().notes.push(note.into()),
            Progress::File { name, stage: FileStage::Checking { .. } } => {
                heard.lock().unwrap().hashed.insert(name.into());
            }
            _ => {}
        })
    }

    pub fn fetch(&self) -> Result<PathBuf> {
        self.fetch_from(self.hub())
    }

    pub fn fetch_offline(&self) -> Result<PathBuf> {
        self.fetch_from(self.hub().with_offline(true))
    }

    pub fn fetch_from(&self, hub: Hub) -> Result<PathBuf> {
        locate(ID, Needs::ALL, &self.options().with_hub(hub))
    }

    pub fn take_heard(&self) -> Heard {
        std::mem::take(&mut self.heard.lock().unwrap())
    }

    pub fn root(&self) -> PathBuf {
        self.cache.path().join("models--tiny--model")
    }

    pub fn blob(&self, file: &str) -> PathBuf {
        self.root().join("blobs").join(etag(file, &chat_model()[file]))
    }

    /// Fills the cache as a tool would that checks nothing: each content goes under the etag of the
    /// chat model's file.
    pub fn plant(&self, contents: &Files) -> PathBuf {
        let (root, commit) = (self.root(), self.mock.state().refs["main"].clone());
        let folder = root.join("snapshots").join(&commit);
        for folder in [&folder, &root.join("blobs"), &root.join("refs")] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(root.join("refs/main"), commit).unwrap();
        for (file, content) in contents {
            fs::write(self.blob(file), content).unwrap();
            let target = Path::new("../..").join(self.blob(file).strip_prefix(&root).unwrap());
            symlink(target, folder.join(file)).unwrap();
        }
        folder
    }
}

#[track_caller]
pub fn assert_whole(fetched: Result<PathBuf>) {
    let (folder, model) = (fetched.unwrap(), chat_model());
    for file in FILES {
        assert!(fs::read(folder.join(file)).unwrap() == model[file], "{file} is wrong");
    }
}

#[track_caller]
pub fn assert_fails(fetched: Result<PathBuf>, cause: &str) {
    let error = fetched.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}
