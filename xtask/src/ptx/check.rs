//! Checks the committed files from their hashes alone, with no compiler.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::artifact;
use super::files::read_text;
use super::manifest::Manifests;

/// A crate package may hold 10 MB, and every clone carries the images' history.
pub(super) const MAX_IMAGE_BYTES: u64 = 8_000_000;

/// The public registry holds other code under names that begin like ours.
const OWN_PREFIXES: [&str; 2] = ["mircuda", "libmir"];

#[derive(Deserialize)]
struct LockFile {
    package: Vec<LockedPackage>,
}

#[derive(Deserialize)]
struct LockedPackage {
    name: String,
    /// Absent for a package that is found by path.
    source: Option<String>,
}

/// Fails, with a list of all the causes, unless the committed files match their sources.
pub fn check(root: &Path) -> Result<()> {
    let artifacts = artifact::discover(root)?;
    let manifests = Manifests::load(root)?;
    let mut problems = Vec::new();
    for stale in artifacts.iter().filter(|artifact| !manifests.is_fresh(artifact)) {
        problems.push(format!("{} is stale: run `cargo xtask ptx`", stale.output().display()));
    }
    for orphan in manifests.orphans(&artifacts)? {
        problems.push(format!("{} has no source: run `cargo xtask ptx`", orphan.display()));
    }
    let mut bytes = 0;
    for image in manifests.images()? {
        bytes += fs::metadata(root.join(image))?.len();
    }
    if bytes > MAX_IMAGE_BYTES {
        problems.push(format!("the images take {bytes} bytes; the limit is {MAX_IMAGE_BYTES}"));
    }
    problems.extend(foreign_namesakes(root)?);

    ensure!(problems.is_empty(), "the check failed:\n  {}", problems.join("\n  "));
    println!("{} generated files are up to date; the images take {bytes} bytes", artifacts.len());
    Ok(())
}

/// Describes each locked package that has one of our names but is not ours.
fn foreign_namesakes(root: &Path) -> Result<Vec<String>> {
    let text = read_text(&root.join("Cargo.lock"))?;
    let lock: LockFile = toml::from_str(&text).context("cannot parse Cargo.lock")?;
    let problems = lock.package.into_iter().filter_map(|LockedPackage { name, source }| {
        let source = source.filter(|_| OWN_PREFIXES.iter().any(|own| name.starts_with(own)))?;
        Some(format!("Cargo.lock takes {name} from {source}, and not from this workspace"))
    });
    Ok(problems.collect())
}
