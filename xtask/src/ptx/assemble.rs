//! Assembles the portable images as a driver would, for the GPUs on which no test runs them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::artifact::{self, Recipe};
use super::files::{read_text, write};
use super::hash;
use super::nvcc::{self, Nvcc, Target};

/// The A100, Ada, Blackwell in data centres, and Blackwell on desktops.
const ARCHITECTURES: [&str; 4] = ["sm_80", "sm_89", "sm_100", "sm_120"];

/// The images that have passed. It is committed, so that a fresh checkout assembles nothing.
const RECORD: &str = "xtask/assembled.json";

/// Assembles the images that have changed since they passed, or those of them that `only` names.
pub fn assemble(root: &Path, only: &[String]) -> Result<()> {
    let mut nvcc = None;
    assemble_with(root, only, |image| {
        let nvcc = match &mut nvcc {
            Some(nvcc) => nvcc,
            none => none.insert(Nvcc::find_or_install(root)?),
        };
        ARCHITECTURES.par_iter().try_for_each(|architecture| nvcc.assemble(image, architecture))
    })
}

pub(super) fn assemble_with(
    root: &Path,
    only: &[String],
    mut assemble: impl FnMut(&Path) -> Result<()>,
) -> Result<()> {
    let mut artifacts = artifact::discover(root)?;
    artifacts.retain(|artifact| artifact.recipe == Recipe::Image(Target::Portable));
    let path = root.join(RECORD);
    let text = if path.exists() { read_text(&path)? } else { "{}".into() };
    let mut record: BTreeMap<PathBuf, String> =
        serde_json::from_str(&text).with_context(|| format!("{RECORD} is damaged: delete it"))?;
    record.retain(|image, _| artifacts.iter().any(|artifact| artifact.output() == *image));

    let settings = format!("{} {}", nvcc::VERSION, ARCHITECTURES.join(" "));
    for image in artifact::select(&artifacts, only)?.into_iter().map(|it| it.output()) {
        let name = image.display();
        let bytes = fs::read(root.join(&image)).with_context(|| format!("cannot read {name}"))?;
        let inputs = hash::of_bytes(&[settings.as_bytes(), &bytes].concat());
        if record.get(&image) != Some(&inputs) {
            assemble(&root.join(&image)).with_context(|| format!("{name} does not assemble"))?;
            println!("{name} assembles for {}", ARCHITECTURES.join(", "));
            record.insert(image, inputs);
            write(&path, (serde_json::to_string_pretty(&record)? + "\n").as_bytes())?;
        }
    }
    Ok(())
}
