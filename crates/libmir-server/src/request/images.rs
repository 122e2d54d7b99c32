//! The images of a chat. They come in data URLs: nothing is ever fetched.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use libmir_models::Image;
use libmir_models::images::ImageProcessor;
use libmir_runtime::Prompt;
use serde_json::json;

use super::Fields;
use crate::error::{Error, Result};

const MAX_IMAGES: usize = 32;

pub struct Images<'a> {
    processor: Option<&'a ImageProcessor>,
    /// Each with the path of its field.
    urls: Vec<(String, String)>,
}

impl<'a> Images<'a> {
    pub fn new(processor: Option<&'a ImageProcessor>) -> Self {
        Self { processor, urls: Vec::new() }
    }

    /// Takes the `image_url` of a message's part.
    pub fn take(&mut self, part: &mut Fields) -> Result<()> {
        let path = part.path("image_url");
        if self.processor.is_none() {
            return Err(Error::invalid(&path, "this model takes no images"));
        }
        if self.urls.len() == MAX_IMAGES {
            return Err(Error::invalid(&path, format!("a chat may have {MAX_IMAGES} images")));
        }
        let mut fields = Fields::at(&path, part.require("image_url")?)?;
        fields.allow_only("detail", &[json!("auto"), json!("high")])?;
        self.urls.push((fields.path("url"), fields.require("url")?));
        fields.finish()
    }

    /// Decodes the images, and puts them in the places that the template has marked.
    pub fn into_prompt(self, tokens: Vec<u32>) -> Result<Prompt> {
        let Some(processor) = self.processor else { return Ok(tokens.into()) };
        let images = self.urls.iter().map(|(path, url)| read(processor, path, url));
        let prompt = processor.prompt(&tokens, &images.collect::<Result<Vec<_>>>()?);
        prompt.map_err(|error| Error::invalid("messages", error))
    }
}

/// The file's own bytes tell its format, whatever type the URL states.
fn read(processor: &ImageProcessor, path: &str, url: &str) -> Result<Image> {
    let Some((_, data)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"))
    else {
        let cause = "must be a data URL, as in data:image/png;base64,...: no other is fetched";
        return Err(Error::invalid(path, cause));
    };
    let file = STANDARD.decode(data);
    let file = file.map_err(|error| Error::invalid(path, format!("is not base64: {error}")))?;
    processor.read(&file).map_err(|error| Error::invalid(path, error))
}
