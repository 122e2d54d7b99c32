//! Turns a request's prompts into jobs. Each prompt and each image takes a turn of its own on the
//! workers, so other requests get theirs between them, and a refusal spares the rest.

use std::sync::Arc;

use libmir_models::Image;
use libmir_runtime::{Job, Prompt};

use crate::budget::Share;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::request::{Endpoint, ImageFile, ImageUrl, Request, Settings, Source};
use crate::workers::Pools;

pub struct Prompts<'a> {
    endpoint: Endpoint,
    settings: Arc<Settings>,
    model: &'a Arc<Model>,
    pools: &'a Pools,
    memory: &'a mut Share,
}

impl<'a> Prompts<'a> {
    /// Adds what the jobs take to `memory`.
    pub async fn jobs(
        request: Request,
        model: &'a Arc<Model>,
        pools: &'a Pools,
        memory: &'a mut Share,
    ) -> Result<Vec<Job>> {
        let Request { format, settings, sources, mut image_urls } = request;
        memory.grow(format.answers * settings.bytes())?;
        let (endpoint, settings) = (format.endpoint, settings.into());
        let (mut prompts, mut jobs) = (Self { endpoint, settings, model, pools, memory }, vec![]);
        for source in sources {
            jobs.push(prompts.job(source, std::mem::take(&mut image_urls)).await?);
        }
        Ok(jobs)
    }

    async fn job(&mut self, source: Source, image_urls: Vec<ImageUrl>) -> Result<Job> {
        let before = self.memory.bytes();
        let (files, image_tokens) = self.open_images(image_urls).await?;
        let tokens = self.encode(source).await?;
        self.reserve_tokens(tokens.len() + image_tokens)?;
        let mut images = Vec::new();
        for file in files {
            images.push(self.pools.pixels.run(file.work(), || file.read()).await?);
        }
        let (endpoint, settings, model) =
            (self.endpoint, self.settings.clone(), self.model.clone());
        let assemble = move || assemble(endpoint, tokens, &images, &settings, &model);
        self.pools.bytes.run(self.memory.bytes() - before, assemble).await
    }

    /// Reserves the memory of the pixels, and gives the files and the tokens that they will take.
    async fn open_images(&mut self, urls: Vec<ImageUrl>) -> Result<(Vec<ImageFile>, usize)> {
        let mut files = Vec::new();
        for url in urls {
            files.push(self.pools.bytes.run(url.bytes(), || url.open()).await?);
        }
        let (count, context) = (files.len(), self.model.limits.max_context);
        let tokens = files.iter().map(|file| file.size.tokens).sum();
        if tokens > context {
            let cause =
                format!("{count} images take {tokens} tokens, over the context of {context}");
            return Err(Error::too_long("messages", cause));
        }
        self.memory.grow(files.iter().map(|file| file.size.bytes()).sum())?;
        Ok((files, tokens))
    }

    async fn encode(&self, source: Source) -> Result<Vec<u32>> {
        if let Source::Tokens(tokens) = source {
            return Ok(tokens);
        }
        let (field, model, size) =
            (self.endpoint.prompt_field(), self.model.clone(), source.size());
        let encode =
            move || source.encode(&model.text).map_err(|error| Error::of_text(field, error));
        self.pools.text.run(size, encode).await
    }

    /// Each answer keeps its own copy of the prompt.
    fn reserve_tokens(&mut self, count: usize) -> Result<()> {
        let fits = self.model.limits.check_context(count);
        fits.map_err(|error| Error::too_long(self.endpoint.prompt_field(), error))?;
        self.memory.grow(self.settings.answers * count * size_of::<u32>())
    }
}

/// Puts the images in the places that the template has marked, and adds the answers.
fn assemble(
    endpoint: Endpoint,
    tokens: Vec<u32>,
    images: &[Image],
    settings: &Settings,
    model: &Model,
) -> Result<Job> {
    let field = endpoint.prompt_field();
    let prompt = match model.images.as_ref().filter(|_| endpoint == Endpoint::Chat) {
        Some(processor) => processor.prompt(&tokens, images),
        None => Ok(Prompt::from(tokens)),
    };
    let prompt = prompt.map_err(|error| Error::invalid(field, error))?;
    let checked = model.limits.check_tokens(&prompt.tokens);
    checked.map_err(|error| Error::of_engine(field, error.into()))?;
    let options = |index| settings.options(&prompt.tokens, index, &model.text);
    let answers: Result<Vec<_>, _> = (0..settings.answers).map(options).collect();
    Ok(Job::new(prompt, answers.map_err(|error| Error::of_text(field, error))?))
}
