//! The images of a chat. They come in data URLs: nothing is ever fetched.

use data_url::DataUrl;
use libmir_models::Image;
use libmir_models::images::ImageProcessor;
use serde_json::json;

use super::Fields;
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

    /// Takes the `image_url` of a message's part.
    pub fn take(&mut self, part: &mut Fields) -> Result<()> {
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
        fields.finish()
    }
}

pub struct ImageUrl {
    processor: ImageProcessor,
    /// That of its field.
    path: String,
    url: String,
}

impl ImageUrl {
    /// The file's own bytes tell its format, whatever type the URL states.
    pub fn read(&self) -> Result<Image> {
        let Self { processor, path, url } = self;
        let cause = "must be a data URL, as in data:image/png;base64,...: no other is fetched";
        let url = DataUrl::process(url).map_err(|_| Error::invalid(path, cause))?;
        let decoded = url.decode_to_vec();
        let (file, _) =
            decoded.map_err(|error| Error::invalid(path, format!("is not base64: {error}")))?;
        processor.read(&file).map_err(|error| Error::invalid(path, error))
    }
}
