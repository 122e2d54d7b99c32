use std::{fmt, sync::Arc};

use crate::{Error, Result, VisionSpec};

/// Pixels at the size in which a vision tower takes them. Clones share them.
///
/// A session whose model has a tower takes one as the content of an embedding span.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    width: usize,
    height: usize,
    tokens: usize,
    pixels: Arc<[u8]>,
}

impl Image {
    /// Takes 8-bit RGB `pixels` in reading order. The sides must be whole
    /// [blocks](VisionSpec::block_size), of which there may be up to `spec.max_tokens`.
    pub fn new(
        spec: &VisionSpec,
        width: usize,
        height: usize,
        pixels: impl Into<Arc<[u8]>>,
    ) -> Result<Self> {
        let (block, pixels) = (spec.block_size(), pixels.into());
        let tokens = (width / block).saturating_mul(height / block);
        let image = Self { width, height, tokens, pixels };
        image.check(spec)?;
        Ok(image)
    }

    /// Checks that the tower of `spec` can encode it, into [`tokens`](Self::tokens) rows.
    pub fn check(&self, spec: &VisionSpec) -> Result<()> {
        let Self { width, height, tokens, .. } = *self;
        let (block, most, bytes) = (spec.block_size(), spec.max_tokens, self.pixels.len());
        let is_tiled = width.is_multiple_of(block) && height.is_multiple_of(block);
        let blocks = (width / block).saturating_mul(height / block);
        let reason = if !is_tiled || blocks != tokens || !(1..=most).contains(&tokens) {
            format!("the tower takes from 1 to {most} whole blocks of {block} x {block}")
        } else if bytes != width * height * 3 {
            format!("it has {bytes} bytes, and not 3 for each pixel")
        } else {
            return Ok(());
        };
        Err(Error::ImageSize { width, height, reason })
    }

    /// Pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Rows of pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The rows that it becomes, and so the placeholders that it needs.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Red, green and blue of each pixel, in reading order.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Image({} x {}, {} tokens)", self.width, self.height, self.tokens)
    }
}
