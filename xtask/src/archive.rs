//! Writes `.tar.gz` files for other machines.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::process::capture;

pub struct Archive(tar::Builder<GzEncoder<File>>);

impl Archive {
    /// Writes what `fill` adds to `out`, prints its name and size, and returns the size.
    pub fn write(out: &Path, fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<u64> {
        let pack = || {
            out.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = GzEncoder::new(File::create(out)?, Compression::default());
            let mut archive = Self(tar::Builder::new(file));
            archive.0.mode(tar::HeaderMode::Deterministic);
            fill(&mut archive)?;
            anyhow::Ok(archive.0.into_inner()?.finish()?.metadata()?.len())
        };
        let bytes = pack().with_context(|| format!("cannot pack {}", out.display()))?;
        println!("{} ({bytes} bytes)", out.display());
        Ok(bytes)
    }

    /// Adds a file, or a folder with all that it holds.
    pub fn add(&mut self, name: &str, path: &Path) -> Result<()> {
        let added = if path.is_dir() {
            self.0.append_dir_all(name, path)
        } else {
            self.0.append_path_with_name(path, name)
        };
        added.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Strips a copy, which leaves cargo's own files and settings alone, so nothing is rebuilt.
    pub fn add_program(&mut self, name: &str, program: &Path) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let stripped = scratch.path().join("stripped");
        capture(Command::new("strip").arg(program).arg("-o").arg(&stripped))?;
        self.add(name, &stripped)
    }

    pub fn add_script(&mut self, name: &str, text: &str) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(text.len() as u64);
        Ok(self.0.append_data(&mut header, name, text.as_bytes())?)
    }
}
