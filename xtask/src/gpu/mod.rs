//! Runs the tests that need a GPU, here or from an archive on another machine.

mod bundle;
mod cargo;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Metadata, Package};

pub use bundle::bundle;

/// The integration test target that holds a crate's GPU tests.
const TEST_TARGET: &str = "gpu";
const CLI_PACKAGE: &str = "libmir-cli";
const CLI_BINARY: &str = "mir";

/// Builds `mir` for release, and says where it is.
pub fn build_mir(workspace: &Metadata) -> Result<PathBuf> {
    let mut command = cargo::release("build", &[]);
    command.args(["--package", CLI_PACKAGE, "--bin", CLI_BINARY]);
    let artifacts = cargo::artifacts(command.current_dir(&workspace.workspace_root))?;
    let mir = artifacts.into_iter().find_map(|artifact| artifact.executable);
    Ok(mir.with_context(|| format!("cargo built no {CLI_BINARY}"))?.into())
}

/// Runs the GPU tests of the named crates, or of all if none is named.
pub fn test(workspace: &Metadata, names: &[String], test_args: &[String]) -> Result<()> {
    let mut command = cargo::release("test", &select(workspace, names)?);
    command.args(["--no-fail-fast", "--test", TEST_TARGET, "--", "--ignored"]).args(test_args);
    let status = command.status().context("cannot start cargo")?;
    ensure!(status.success(), "the GPU tests failed ({status})");
    Ok(())
}

/// The named crates, or all that have GPU tests if none is named.
fn select<'a>(workspace: &'a Metadata, names: &[String]) -> Result<Vec<&'a Package>> {
    let mut packages = workspace.workspace_packages();
    packages.retain(|package| {
        package.targets.iter().any(|target| target.is_test() && target.name == TEST_TARGET)
    });
    ensure!(!packages.is_empty(), "no crate has a test target named {TEST_TARGET}");
    let known: Vec<&str> = packages.iter().map(|package| package.name.as_str()).collect();
    for name in names {
        let has_tests = known.contains(&name.as_str());
        ensure!(has_tests, "{name} has no GPU tests; these crates do: {}", known.join(", "));
    }
    packages.retain(|package| names.is_empty() || names.contains(&package.name));
    Ok(packages)
}
