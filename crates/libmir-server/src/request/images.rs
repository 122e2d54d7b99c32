//! The images of a chat. They come in data URLs: nothing is ever fetched.

use data_url::DataUrl;
use libmir_models::Image;
use libmir_models::images::{ImageProcessor, ImageSize};
use serde_json::json;

use super::fields::Fields;
use crate::error::{Error, Result};

const MAX_IMAGES: usize = 32;

/// Gathers a chat's images, and decodes none.
pub struct ImageUrls<'a> {
    processor: Option<&'a ImageProcessor>,
    pub urls: Vec<ImageUrl>,
}

impl<'a> ImageUrls<'a> {
    pub fn new(processor: Option<&'a ImageProcessor>) -> Self {
        Self { processor, urls: Vec::new() }
    }

    /// Takes the fields of a message's part.
    pub fn take(&mut self, mut part: Fields) -> Result<()> {
        let path = part.path("image_url");
        let Some(processor) = self.processor.cloned() else {
            return Err(Error::invalid(&path, "this model takes no images"));
        };
        if self.urls.len() == MAX_IMAGES {
            return Err(Error::invalid(&path, format!("a chat may have {MAX_IMAGES} images")));
        }
        let mut fields = Fields::at(&path, part.require("image_url")?)?;
        fields.allow_only("detail", &[json!("auto"), json!("high")])?;
        self.urls.push(ImageUrl {
            processor,
            path: fields.path("url"),
            url: fields.require("url")?,
        });
        fields.finish().and(part.finish())
    }
}

pub struct ImageUrl {
    processor: ImageProcessor,
    /// That of its field.
    path: String,
    url: String,
}

impl ImageUrl {
    pub fn bytes(&self) -> usize {
        self.url.len()
    }

    /// The file's own bytes tell its format, whatever type the URL states.
    pub fn open(self) -> Result<ImageFile> {
        let Self { processor, path, url } = self;
        let cause = "must be a data URL, as in data:image/png;base64,...: no other is fetched";
        let url = DataUrl::process(&url).map_err(|_| Error::invalid(&path, cause))?;
        let decoded = url.decode_to_vec();
        let (file, _) =
            decoded.map_err(|error| Error::invalid(&path, format!("is not base64: {error}")))?;
        let size = processor.measure(&file).map_err(|error| Error::invalid(&path, error))?;
        Ok(ImageFile { processor, path, file, size })
    }
}

/// A file of which only the header has been read.
pub struct ImageFile {
    processor: ImageProcessor,
    path: String,
    file: Vec<u8>,
    pub size: ImageSize,
}

impl ImageFile {
    /// The work of reading it, in pixels.
    pub fn work(&self) -> usize {
        self.size.file_pixels + self.size.pixels + self.file.len()
    }

    pub fn read(self) -> Result<Image> {
        self.processor.read(&self.file).map_err(|error| Error::invalid(&self.path, error))
    }
}
