//! The record, beside each crate's images, of what its generated files were made from.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::artifact::{Artifact, IMAGE_FOLDER, OWNERS, Recipe};
use super::files::{read_text, write};
use super::hash;

/// One crate's entries, by the path of the generated file inside the crate.
type Manifest = BTreeMap<String, Entry>;

#[derive(Deserialize, PartialEq, Serialize)]
struct Entry {
    inputs: String,
    output: String,
}

impl Entry {
    fn new(artifact: &Artifact, contents: &[u8]) -> Self {
        Self { inputs: artifact.inputs.clone(), output: hash::of_bytes(contents) }
    }
}

/// The manifests of all the crates that embed images.
pub struct Manifests {
    root: PathBuf,
    by_owner: BTreeMap<&'static str, Manifest>,
}

impl Manifests {
    pub fn load(root: &Path) -> Result<Self> {
        let mut by_owner = BTreeMap::new();
        for owner in OWNERS {
            let path = manifest_path(root, owner);
            if path.exists() {
                let manifest = serde_json::from_str(&read_text(&path)?).with_context(|| {
                    format!("{} is damaged: delete it and run `cargo xtask ptx`", path.display())
                })?;
                by_owner.insert(owner, manifest);
            }
        }
        Ok(Self { root: root.to_owned(), by_owner })
    }

    /// Whether the file exists, is unedited, and was made from the present inputs.
    pub fn is_fresh(&self, artifact: &Artifact) -> bool {
        let path = self.root.join(artifact.output());
        let contents = match artifact.recipe {
            Recipe::Image(_) => fs::read(path).ok(),
            Recipe::Bindings => read_text(&path).ok().map(String::into_bytes),
        };
        let manifest = self.by_owner.get(artifact.owner());
        let entry = manifest.and_then(|manifest| manifest.get(&artifact.path_in_owner()));
        contents.is_some_and(|contents| entry == Some(&Entry::new(artifact, &contents)))
    }

    /// Writes the file and its entry.
    pub fn store(&mut self, artifact: &Artifact, contents: &[u8]) -> Result<()> {
        write(&self.root.join(artifact.output()), contents)?;
        let manifest = self.by_owner.entry(artifact.owner()).or_default();
        manifest.insert(artifact.path_in_owner(), Entry::new(artifact, contents));
        save(&self.root, artifact.owner(), manifest)
    }

    /// The images on disk, with a source or without, relative to the workspace root.
    pub fn images(&self) -> Result<Vec<PathBuf>> {
        let mut images = Vec::new();
        let folders = OWNERS.map(|owner| Path::new(owner).join(IMAGE_FOLDER));
        for folder in folders.iter().filter(|folder| self.root.join(folder).exists()) {
            for entry in fs::read_dir(self.root.join(folder))? {
                images.push(folder.join(entry?.file_name()));
            }
        }
        images.retain(|path| path.extension().is_some_and(|extension| extension == "fatbin"));
        images.sort();
        Ok(images)
    }

    /// The images on disk that no source compiles to.
    pub fn orphans(&self, artifacts: &[Artifact]) -> Result<Vec<PathBuf>> {
        let mut images = self.images()?;
        images.retain(|image| artifacts.iter().all(|artifact| artifact.output() != *image));
        Ok(images)
    }

    /// Deletes the orphans and their entries, and returns their paths.
    pub fn remove_orphans(&mut self, artifacts: &[Artifact]) -> Result<Vec<PathBuf>> {
        let orphans = self.orphans(artifacts)?;
        for orphan in &orphans {
            fs::remove_file(self.root.join(orphan))
                .with_context(|| format!("cannot remove {}", orphan.display()))?;
        }
        for (owner, manifest) in &mut self.by_owner {
            manifest.retain(|path, _| {
                artifacts.iter().any(|artifact| artifact.output() == Path::new(owner).join(path))
            });
            save(&self.root, owner, manifest)?;
        }
        Ok(orphans)
    }
}

fn manifest_path(root: &Path, owner: &str) -> PathBuf {
    root.join(owner).join(IMAGE_FOLDER).join("manifest.json")
}

fn save(root: &Path, owner: &str, manifest: &Manifest) -> Result<()> {
    let text = serde_json::to_string_pretty(manifest)? + "\n";
    write(&manifest_path(root, owner), text.as_bytes())
}
