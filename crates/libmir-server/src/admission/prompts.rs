//! Turns a request's prompts into jobs. Each prompt and each image takes a turn of its own on the
//! workers, so other requests get theirs between them, and a refusal spares the rest.

use std::mem::take;
use std::sync::Arc;

use libmir_runtime::{Job, Prompt};

use super::answers::Sent;
use crate::budget::Share;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::request::{Format, ImageFile, ImageUrl, Settings, Source};
use crate::workers::Pools;

/// Compiling a grammar takes about as long for each of its bytes as tokenizing does for so many.
const GRAMMAR_WORK: usize = 16;

pub struct Prompts<'a> {
    /// The one that a refusal names.
    pub field: &'static str,
    /// The answers that each keep a copy of a prompt. With none, it need not fit in the context.
    pub answers: usize,
    pub model: &'a Arc<Model>,
    pub pools: &'a Pools,
    /// What the prompts take.
    pub memory: Share,
}

impl Prompts<'_> {
    pub async fn job(
        &mut self,
        source: Source,
        settings: Arc<Settings>,
        format: &Format,
    ) -> Result<(Job, Sent)> {
        self.memory.grow(self.answers * settings.bytes())?;
        let text = match &source {
            Source::Text { text, .. } if format.echoes_prompt => Some(text.clone()),
            _ => None,
        };
        let prompt = self.prompt(source).await?;
        let (field, model, Format { echoes_prompt, lists_ids, .. }) =
            (self.field, self.model.clone(), format);
        let (echoes, is_repeated) = (*echoes_prompt, *echoes_prompt || *lists_ids);
        let size =
            settings.grammar_bytes * GRAMMAR_WORK + if echoes { prompt.tokens.len() } else { 0 };
        let assemble = move || {
            let mut sent = Sent { length: prompt.tokens.len(), ..Sent::default() };
            if is_repeated {
                sent.tokens = prompt.tokens[..].into();
            }
            if echoes {
                sent.text =
                    text.map_or_else(|| model.text.tokenizer().decode(&sent.tokens), Ok)?.into();
            }
            let answers = settings.options(&prompt.tokens, &model.text);
            Ok((Job::new(prompt, answers.map_err(|error| Error::of_text(field, error))?), sent))
        };
        let (job, sent) = self.pools.text.run(size, assemble).await?;
        self.memory.grow(size_of_val(&*sent.tokens) + sent.text.len())?;
        Ok((job, sent))
    }

    /// Encodes it, and puts its images in the places that the template has marked.
    pub async fn prompt(&mut self, mut source: Source) -> Result<Prompt> {
        let (before, urls) = (
            self.memory.bytes(),
            match &mut source {
                Source::Chat { images, .. } => Some(take(images)),
                _ => None,
            },
        );
        let is_chat = urls.is_some();
        let (files, image_tokens) = self.open_images(urls.unwrap_or_default()).await?;
        let tokens = self.encode(source).await?;
        self.reserve_tokens(tokens.len() + image_tokens)?;
        let mut images = Vec::new();
        for file in files {
            images.push(self.pools.pixels.run(file.work(), || file.read()).await?);
        }
        let (field, model, must_fit) = (self.field, self.model.clone(), self.answers > 0);
        let assemble = move || {
            let prompt = match model.images.as_ref().filter(|_| is_chat) {
                Some(processor) => processor
                    .prompt(&tokens, &images)
                    .map_err(|error| Error::invalid(field, error))?,
                None => Prompt::from(tokens),
            };
            if must_fit {
                let checked = model.limits.check_tokens(&prompt.tokens);
                checked.map_err(|error| Error::of_engine(field, error.into()))?;
            }
            Ok(prompt)
        };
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
            return Err(Error::too_long(self.field, cause));
        }
        self.memory.grow(files.iter().map(|file| file.size.bytes()).sum())?;
        Ok((files, tokens))
    }

    async fn encode(&self, source: Source) -> Result<Vec<u32>> {
        if let Source::Tokens(tokens) = source {
            return Ok(tokens);
        }
        let (field, model, size) = (self.field, self.model.clone(), source.size());
        let encode =
            move || source.encode(&model.text).map_err(|error| Error::of_text(field, error));
        self.pools.text.run(size, encode).await
    }

    fn reserve_tokens(&mut self, count: usize) -> Result<()> {
        if self.answers > 0 {
            let fits = self.model.limits.check_context(count);
            fits.map_err(|error| Error::too_long(self.field, error))?;
        }
        self.memory.grow(self.answers.max(1) * count * size_of::<u32>())
    }
}
