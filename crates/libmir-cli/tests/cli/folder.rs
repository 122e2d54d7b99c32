use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::mir;

/// What transformers answers with the chat model: `raw`, `chat` or `system`.
pub fn expected_answer(kind: &str) -> Value {
    read_json(Path::new("../../fixtures/text/expected.json"))["answers"][kind].take()
}

pub fn expected_stdout(kind: &str) -> String {
    format!("{}\n", expected_answer(kind)["text"].as_str().unwrap())
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a model's folder, to edit.
pub struct Folder(TempDir);

impl Folder {
    pub fn copy(model: &str) -> Self {
        let folder = TempDir::new().unwrap();
        for entry in fs::read_dir(model).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn with(self, file: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path().join(file), content).unwrap();
        self
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path().join(file)).unwrap();
        self
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut value = read_json(&self.path().join(file));
        change(&mut value);
        self.with(file, value.to_string())
    }

    /// `mir` with this model, on the CPU.
    pub fn mir(&self, line: &str) -> Command {
        let mut command = mir(line);
        command.args(["--device", "cpu", "--model"]).arg(self.path());
        command
    }
}
