//! Keeps the committed kernel images and parameter bindings in step with `kernels/`.

mod artifact;
mod assemble;
mod bindings;
mod check;
mod files;
mod hash;
mod manifest;
mod nvcc;
mod resources;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use artifact::{Artifact, Recipe, select};
pub use assemble::assemble;
pub use check::check;
use files::Built;
use manifest::Manifests;
use nvcc::Nvcc;

/// Rebuilds what is stale, and removes the images whose source is gone.
///
/// If `only` names any sources, the others are left as they are.
pub fn update(root: &Path, only: &[String]) -> Result<()> {
    let artifacts = artifact::discover(root)?;
    let mut manifests = Manifests::load(root)?;
    for orphan in manifests.remove_orphans(&artifacts)? {
        println!("removed {}", orphan.display());
    }
    let mut stale = select(&artifacts, only)?;
    stale.retain(|artifact| !manifests.is_fresh(artifact));

    let needs_nvcc = stale.iter().any(|artifact| artifact.recipe != Recipe::Bindings);
    let nvcc = needs_nvcc.then(|| Nvcc::find_or_install(root)).transpose()?;
    rebuild(&stale, manifests, |artifact| match artifact.recipe {
        Recipe::Bindings => bindings::generate(root, &artifact.source),
        Recipe::Image(target) => {
            nvcc.as_ref().context("nvcc is missing")?.compile(root, &artifact.source, target)
        }
    })?;
    println!("rebuilt {} of {} files", stale.len(), artifacts.len());
    Ok(())
}

/// Builds in parallel. Each result is stored at once, so a failure or an interrupt loses no other.
fn rebuild(
    stale: &[&Artifact],
    manifests: Manifests,
    build: impl Fn(&Artifact) -> Result<Built> + Sync,
) -> Result<()> {
    let manifests = Mutex::new(manifests);
    let build_and_store = |artifact: &Artifact| -> Result<()> {
        let start = Instant::now();
        let Built { bytes, report } = build(artifact)?;
        manifests.lock().unwrap_or_else(PoisonError::into_inner).store(artifact, &bytes)?;
        let (output, seconds) = (artifact.output(), start.elapsed().as_secs_f32());
        print!("{} ({} bytes, {seconds:.1} s)\n{report}", output.display(), bytes.len());
        Ok(())
    };
    let mut failures: Vec<String> = stale
        .par_iter()
        .with_max_len(1)
        .filter_map(|artifact| {
            let error = build_and_store(artifact).err()?;
            Some(format!("{}: {error:#}", artifact.source.display()))
        })
        .collect();
    let count = failures.len();
    // A source's two images usually fail with the same message.
    failures.dedup();
    ensure!(count == 0, "{count} of {} files failed\n\n{}", stale.len(), failures.join("\n\n"));
    Ok(())
}
