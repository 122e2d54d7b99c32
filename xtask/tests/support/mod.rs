//! A miniature workspace to run tasks in.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

pub struct Workspace(TempDir);

impl Workspace {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let workspace = Self(TempDir::new().unwrap());
        for (path, text) in files {
            fs::create_dir_all(workspace.path(path).parent().unwrap()).unwrap();
            fs::write(workspace.path(path), text).unwrap();
        }
        workspace
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn xtask(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.current_dir(&self.0).env("CARGO_TARGET_DIR", self.path("built")).args(arguments);
        command
    }
}

/// Checks a command's exit code, and returns all that it printed.
#[track_caller]
pub fn expect_exit(code: i32, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}
