use std::{fs, path::PathBuf};

use libmir_models::text::{Chat, TextModel};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

pub const TOKENIZERS: [&str; 2] = ["byte-level", "byte-fallback"];
pub const BOS: u32 = 0;
pub const EOS: u32 = 1;
pub const START: u32 = 2;
pub const END: u32 = 3;
pub const PAD: u32 = 4;

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from("../../fixtures/text").join(name)
}

pub fn open(name: &str) -> TextModel {
    TextModel::open(fixture(name)).unwrap()
}

pub fn template(name: &str) -> String {
    fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap()
}

/// The part of `expected.json` at a JSON pointer.
pub fn expected<T: DeserializeOwned>(pointer: &str) -> T {
    let all: Value = serde_json::from_slice(&fs::read(fixture("expected.json")).unwrap()).unwrap();
    T::deserialize(all.pointer(pointer).unwrap()).unwrap()
}

pub fn user(content: &str) -> Chat {
    Chat::new().with_message("user", content)
}

/// A folder to edit, which starts with a fixture's tokenizer and no template.
pub struct Folder(TempDir);

impl Folder {
    pub fn new(tokenizer: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        ["tokenizer.json", "tokenizer_config.json"].into_iter().fold(folder, |folder, file| {
            folder.with(file, fs::read_to_string(fixture(tokenizer).join(file)).unwrap())
        })
    }

    pub fn with(self, file: &str, content: impl ToString) -> Self {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
        self
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.0.path().join(file)).unwrap();
        self
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap()
    }

    pub fn open(&self) -> TextModel {
        TextModel::open(self.0.path()).unwrap()
    }

    pub fn error(&self) -> String {
        TextModel::open(self.0.path()).unwrap_err().to_string()
    }
}
