//! Turns image files and a prompt's tokens into a request.
//!
//! A chat template writes one placeholder for each part `{"type": "image"}` of a message.
//! [`ImageProcessor::prompt`] gives each its image. The session encodes an image when its tokens
//! run, so one that the prefix cache holds is not encoded again.
//!
//! ```
//! use libmir_models::{Checkpoint, images::ImageProcessor};
//!
//! let checkpoint = Checkpoint::open("../../fixtures/vision")?.with_vision()?;
//! let processor = ImageProcessor::new(&checkpoint)?;
//! let image = processor.read(&std::fs::read("../../fixtures/vision/wide.png")?)?;
//!
//! let placeholder = checkpoint.vision().unwrap().tokens.placeholder;
//! let prompt = processor.prompt(&[2, placeholder, 7], &[image])?;
//! assert_eq!(prompt.spans[0].positions(), 2..62);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod decode;
mod error;
mod limits;
mod resize;

use std::{iter, sync::Arc};

pub use error::{Error, Result};
use libmir_runtime::{Prompt, backend::EmbeddingSpan};
pub use limits::{MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};

use crate::{Checkpoint, Image, ImageTokens, VisionSpec};

/// What reading an image file would take and give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageSize {
    /// The pixels that the file holds.
    pub file_pixels: usize,
    /// Those of the resized [`Image`].
    pub pixels: usize,
    /// The rows that it becomes.
    pub tokens: usize,
}

impl ImageSize {
    /// The memory of the resized [`Image`].
    pub fn bytes(&self) -> usize {
        3 * self.pixels
    }
}

/// Prepares images for one model. It runs on the calling thread, and clones are cheap.
#[derive(Clone, Debug)]
pub struct ImageProcessor {
    spec: Arc<VisionSpec>,
}

impl ImageProcessor {
    /// Fails unless the checkpoint is [`with_vision`](Checkpoint::with_vision).
    pub fn new(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { spec: checkpoint.vision().ok_or(Error::TowerNotLoaded)?.clone().into() })
    }

    /// Decodes a PNG, JPEG or WebP file, turns it as its EXIF data says, drops any alpha, and
    /// resizes it as the model's own processor does.
    ///
    /// A file past [`MAX_FILE_BYTES`], [`MAX_PIXELS`] or [`MAX_SIDE`] is refused before decoding.
    pub fn read(&self, file: &[u8]) -> Result<Image> {
        resize::fit(decode::rgb(file)?, &self.spec)
    }

    /// Reads only the header of a file, so that a server can refuse it before [`read`](Self::read).
    pub fn measure(&self, file: &[u8]) -> Result<ImageSize> {
        let [width, height] = decode::dimensions(file)?;
        let tokens = resize::blocks(width, height, &self.spec)?.iter().product::<usize>();
        let pixels = tokens * self.spec.block_size().pow(2);
        Ok(ImageSize { file_pixels: width * height, pixels, tokens })
    }

    /// The prompt for `tokens` that hold one placeholder for each of `images`, as those of a chat
    /// template do. Each becomes the image's rows, between its opening and closing tokens.
    pub fn prompt(&self, tokens: &[u32], images: &[Image]) -> Result<Prompt> {
        let ImageTokens { begin, placeholder, end, are_in_template } = self.spec.tokens;
        self.check_placeholders(tokens, images, images.len())?;
        let (mut expanded, mut remaining) = (Vec::new(), images.iter());
        for &token in tokens {
            if token == placeholder
                && let Some(image) = remaining.next()
            {
                let rows = iter::repeat_n(placeholder, image.tokens());
                let [begin, end] = [begin, end].map(|token| (!are_in_template).then_some(token));
                expanded.extend(begin.into_iter().chain(rows).chain(end));
            } else {
                expanded.push(token);
            }
        }
        self.expanded_prompt(&expanded, images)
    }

    /// The prompt for `tokens` that already hold a run of placeholders for each of `images`, with
    /// one for each of its rows.
    pub fn expanded_prompt(&self, tokens: &[u32], images: &[Image]) -> Result<Prompt> {
        self.check_placeholders(tokens, images, images.iter().map(Image::tokens).sum())?;
        let (mut prompt, mut end) = (Prompt::from(tokens), 0);
        let is_placeholder = |&&token: &&u32| token == self.spec.tokens.placeholder;
        for (index, image) in images.iter().enumerate() {
            let start =
                end + tokens[end..].iter().take_while(|token| !is_placeholder(token)).count();
            let placeholders = tokens[start..].iter().take_while(is_placeholder).count();
            if placeholders != image.tokens() {
                return Err(Error::PlaceholderRun {
                    index,
                    placeholders,
                    expected: image.tokens(),
                });
            }
            end = start + placeholders;
            let identity = [&image.width().to_le_bytes(), image.pixels()].concat();
            let span = EmbeddingSpan::from_content(start..end, image.clone(), &identity);
            let columns =
                if self.spec.is_grid { image.width() / self.spec.block_size() } else { 0 };
            prompt =
                prompt.with_span(span.with_two_way(self.spec.is_two_way).with_columns(columns));
        }
        Ok(prompt)
    }

    fn check_placeholders(&self, tokens: &[u32], images: &[Image], expected: usize) -> Result<()> {
        let token = self.spec.tokens.placeholder;
        let placeholders = tokens.iter().filter(|&&other| other == token).count();
        if placeholders != expected {
            let images = images.len();
            return Err(Error::PlaceholderCount { token, placeholders, expected, images });
        }
        Ok(())
    }
}
