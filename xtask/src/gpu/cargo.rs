//! Release builds through cargo.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Artifact, Message, Package};

/// A cargo command on the release profile of some packages.
pub fn release(subcommand: &str, packages: &[&Package]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args([subcommand, "--release"]);
    for package in packages {
        cargo.args(["--package", &package.name]);
    }
    // `cargo run` describes the xtask in these. Build scripts that watch them (ring's does) would
    // run again at each change between this build and a plain `cargo build`.
    for (name, _) in env::vars_os() {
        let describes_package = |prefix| name.to_string_lossy().starts_with(prefix);
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].into_iter().any(describes_package) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs a build, showing its progress and errors, and returns what it made.
pub fn artifacts(build: &mut Command) -> Result<Vec<Artifact>> {
    build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = build.output().context("cannot start cargo")?;
    ensure!(output.status.success(), "the build failed ({})", output.status);
    let mut artifacts = Vec::new();
    for message in Message::parse_stream(output.stdout.as_slice()) {
        if let Message::CompilerArtifact(artifact) = message? {
            artifacts.push(artifact);
        }
    }
    Ok(artifacts)
}
