//! Runs other programs.

use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

/// Runs a command and collects its output. If it fails, the error holds its message.
pub fn capture(command: &mut Command) -> Result<Output> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot start {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({}):\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(output)
}
