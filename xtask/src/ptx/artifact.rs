//! Which files are generated from `kernels/`, and where they go. Paths are relative to the workspace root.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use walkdir::WalkDir;

use super::nvcc::{self, Target};
use super::{bindings, hash};

/// The folder of a crate that holds its images and its manifest.
pub const IMAGE_FOLDER: &str = "images";
/// The crates that embed images.
pub const OWNERS: [&str; 2] = [CORE_CRATE, OPS_CRATE];

const CORE_CRATE: &str = "crates/mircuda";
const OPS_CRATE: &str = "crates/mircuda-ops";
const CORE_KERNELS: &str = "kernels/matmul";
const PARAMS_HEADER: &str = "kernels/include/params.h";

/// How an artifact is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recipe {
    /// By nvcc, from a `.cu` file.
    Image(Target),
    /// By bindgen, from the header of parameter structs.
    Bindings,
}

/// A generated file that is committed.
#[derive(Debug)]
pub struct Artifact {
    pub source: PathBuf,
    pub recipe: Recipe,
    /// The hash of the source, the headers that it includes and the tool's settings.
    pub inputs: String,
}

impl Artifact {
    fn new(root: &Path, source: &Path, recipe: Recipe) -> Result<Self> {
        let settings = match recipe {
            Recipe::Image(target) => nvcc::settings(source, target),
            Recipe::Bindings => bindings::SETTINGS.to_owned(),
        };
        let inputs = hash::of_inputs(root, source, &settings)?;
        Ok(Self { source: source.to_owned(), recipe, inputs })
    }

    /// The source's name, without folder and extension.
    pub fn name(&self) -> String {
        stem(&self.source)
    }

    /// The folder of the crate that holds the file.
    pub fn owner(&self) -> &'static str {
        if self.source.starts_with(CORE_KERNELS) { CORE_CRATE } else { OPS_CRATE }
    }

    /// The file's path inside its crate.
    pub fn path_in_owner(&self) -> String {
        match self.recipe {
            Recipe::Image(target) => format!("{IMAGE_FOLDER}/{}.{target}.fatbin", self.name()),
            Recipe::Bindings => "src/params/generated.rs".to_owned(),
        }
    }

    /// The file's path inside the workspace.
    pub fn output(&self) -> PathBuf {
        Path::new(self.owner()).join(self.path_in_owner())
    }
}

/// Every artifact that the sources under `kernels/` call for, in a fixed order.
pub fn discover(root: &Path) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::new();
    for entry in WalkDir::new(root.join("kernels")).sort_by_file_name() {
        let entry = entry?;
        let source = entry.path().strip_prefix(root)?;
        for &recipe in recipes(source) {
            artifacts.push(Artifact::new(root, source, recipe)?);
        }
    }
    refuse_clashes(&artifacts)?;
    Ok(artifacts)
}

/// The bindings and the images of the named sources, or everything if none is named.
pub fn select<'a>(artifacts: &'a [Artifact], names: &[String]) -> Result<Vec<&'a Artifact>> {
    for name in names {
        let exists = artifacts.iter().any(|artifact| artifact.name() == *name);
        ensure!(exists, "there is no {name}.cu under kernels/");
    }
    let is_selected = |artifact: &&Artifact| {
        names.is_empty() || artifact.recipe == Recipe::Bindings || names.contains(&artifact.name())
    };
    Ok(artifacts.iter().filter(is_selected).collect())
}

fn recipes(source: &Path) -> &'static [Recipe] {
    if source == Path::new(PARAMS_HEADER) {
        &[Recipe::Bindings]
    } else if source.extension().is_none_or(|extension| extension != "cu") {
        &[]
    } else if stem(source).ends_with("_sm90") {
        &[Recipe::Image(Target::Tuned)]
    } else if stem(source).ends_with("_sm80") {
        &[Recipe::Image(Target::Portable)]
    } else {
        &[Recipe::Image(Target::Portable), Recipe::Image(Target::Tuned)]
    }
}

fn refuse_clashes(artifacts: &[Artifact]) -> Result<()> {
    let mut sources = HashMap::new();
    for artifact in artifacts {
        if let Some(first) = sources.insert(artifact.output(), &artifact.source) {
            bail!(
                "{} and {} both compile to {}: rename one",
                first.display(),
                artifact.source.display(),
                artifact.output().display()
            );
        }
    }
    Ok(())
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().display().to_string()
}
