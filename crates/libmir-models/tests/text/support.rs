use std::{
    fs,
    path::{Path, PathBuf},
};

use libmir_models::text::{Chat, TextModel};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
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

    /// Adds tokens to `tokenizer.json`.
    pub fn with_tokens(self, spellings: &[&str], special: bool) -> Self {
        let first = self.open().tokenizer().vocabulary();
        let mut file: Value = serde_json::from_str(&self.read("tokenizer.json")).unwrap();
        let added = file["added_tokens"].as_array_mut().unwrap();
        for (spelling, id) in spellings.iter().zip(first..) {
            let mut token = added[0].clone();
            (token["id"], token["content"], token["special"]) =
                (json!(id), json!(spelling), json!(special));
            added.push(token);
        }
        self.with("tokenizer.json", file)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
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
