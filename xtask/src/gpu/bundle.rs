//! Packs the GPU tests for a machine that has no Rust.
//!
//! ```text
//! run-tests
//! bench/
//! bin/mir
//! crates/<crate>/gpu-tests
//! crates/<crate>/benches/<benchmark>
//! fixtures/
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Artifact, Metadata, Package};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::{CLI_BINARY, CLI_PACKAGE, TEST_TARGET, cargo, select};
use crate::process::capture;

const MAX_BUNDLE_BYTES: u64 = 40_000_000;
const DATA_FOLDERS: [&str; 2] = ["bench", "fixtures"];
const RUN_TESTS: &str = include_str!("run-tests");

/// A program that cargo built, and its place in the archive.
struct Program {
    built: PathBuf,
    packed: String,
}

/// Builds and packs `mir`, with the tests and benchmarks of the named crates, or of all.
pub fn bundle(workspace: &Metadata, names: &[String], out: Option<PathBuf>) -> Result<()> {
    let out = out.unwrap_or_else(|| workspace.target_directory.join("gpu-bundle.tar.gz").into());
    let programs = build(workspace, &select(workspace, names)?)?;
    pack(&programs, workspace.workspace_root.as_std_path(), &out)
        .with_context(|| format!("cannot pack {}", out.display()))?;

    let bytes = fs::metadata(&out)?.len();
    ensure!(
        bytes <= MAX_BUNDLE_BYTES,
        "{} takes {bytes} bytes; the limit is {MAX_BUNDLE_BYTES}",
        out.display()
    );
    println!("{} ({bytes} bytes)", out.display());
    Ok(())
}

/// Builds everything in one cargo call, so that features unify and no crate is compiled twice.
fn build(workspace: &Metadata, packages: &[&Package]) -> Result<Vec<Program>> {
    let mut command = cargo::release("build", packages);
    command.args(["--package", CLI_PACKAGE, "--bin", CLI_BINARY, "--test", TEST_TARGET]);
    for target in packages.iter().flat_map(|package| &package.targets) {
        if target.is_bench() {
            command.args(["--bench", &target.name]);
        }
    }
    let artifacts = cargo::artifacts(command.current_dir(&workspace.workspace_root))?;
    Ok(artifacts.iter().filter_map(|artifact| place(artifact, packages)).collect())
}

/// Where an artifact goes in the archive, if it belongs there.
fn place(artifact: &Artifact, packages: &[&Package]) -> Option<Program> {
    let built = artifact.executable.clone()?.into();
    let target = &artifact.target;
    if target.is_bin() {
        return Some(Program { built, packed: format!("bin/{}", target.name) });
    }
    let package = &packages.iter().find(|package| package.id == artifact.package_id)?.name;
    let packed = if target.is_bench() {
        format!("crates/{package}/benches/{}", target.name)
    } else {
        format!("crates/{package}/gpu-tests")
    };
    Some(Program { built, packed })
}

fn pack(programs: &[Program], root: &Path, out: &Path) -> Result<()> {
    out.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut archive = tar::Builder::new(GzEncoder::new(File::create(out)?, Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);

    let mut header = tar::Header::new_gnu();
    header.set_mode(0o755);
    header.set_size(RUN_TESTS.len() as u64);
    archive.append_data(&mut header, "run-tests", RUN_TESTS.as_bytes())?;

    // Stripping copies leaves cargo's own files and settings alone, so nothing is rebuilt.
    let scratch = tempfile::tempdir()?;
    let stripped = scratch.path().join("stripped");
    for program in programs {
        capture(Command::new("strip").arg(&program.built).arg("-o").arg(&stripped))?;
        archive.append_path_with_name(&stripped, &program.packed)?;
    }
    for name in DATA_FOLDERS {
        let folder = root.join(name);
        archive
            .append_dir_all(name, &folder)
            .with_context(|| format!("cannot read {}", folder.display()))?;
    }
    archive.into_inner()?.finish()?;
    Ok(())
}
