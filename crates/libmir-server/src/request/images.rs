//! The images of a chat. They come in data URLs: nothing is ever fetched.

use data_url::DataUrl;
use libmir_models::Image;
use libmir_models::images::{ImageProcessor, ImageSize};

use crate::error::{Error, Result};

pub struct ImageUrl {
    processor: ImageProcessor,
    /// That of its field.
    path: String,
    url: String,
}

impl ImageUrl {
    pub fn new(processor: ImageProcessor, path: String, url: String) -> Self {
        Self { processor, path, url }
    }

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
