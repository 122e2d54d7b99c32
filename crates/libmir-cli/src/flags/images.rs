//! The images of a prompt.

use std::path::PathBuf;

use anyhow::{Context, Result};
use libmir::Vision;
use libmir_models::images::{ImageProcessor, MAX_FILE_BYTES};
use libmir_models::{Checkpoint, Image};

use crate::file;

#[derive(clap::Args)]
pub struct ImageArgs {
    /// A PNG, JPEG or WebP file for the prompt. May be repeated
    #[arg(long = "image", id = "image", value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

impl ImageArgs {
    /// The tower is loaded only if there are images for it.
    pub fn vision(&self) -> Vision {
        if self.files.is_empty() { Vision::Off } else { Vision::Required }
    }

    /// Reads the files, if there are any.
    pub fn read(&self, checkpoint: &Checkpoint) -> Result<Option<(ImageProcessor, Vec<Image>)>> {
        if self.files.is_empty() {
            return Ok(None);
        }
        let processor = ImageProcessor::new(checkpoint)?;
        let images = self.files.iter().map(|path| {
            let image = processor.read(&file::read(path, MAX_FILE_BYTES)?);
            image.with_context(|| format!("cannot use {}", path.display()))
        });
        let images = images.collect::<Result<_>>()?;
        Ok(Some((processor, images)))
    }
}
