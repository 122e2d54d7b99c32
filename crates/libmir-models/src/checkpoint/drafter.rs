//! A second decoder, which guesses the first one's tokens.

use std::path::Path;

use super::Checkpoint;
use crate::family::{self, built_in};
use crate::weights::map_tensors;
use crate::{DecoderSpec, Error, ModelFiles, Result, TokenTable};

impl Checkpoint {
    /// Adds the checkpoint's own head for multi-token prediction as its drafter. It stays as stored,
    /// whatever [`quantize`](Self::quantize) does.
    ///
    /// Fails with [`Error::NoDraftHead`] if it has none.
    pub fn with_own_drafter(self) -> Result<Self> {
        let spec = family::draft_head(&self.files, &self.spec, self.seed.is_some())?;
        let files = ModelFiles::clone(&self.files);
        self.with_described_drafter(files, spec)
    }

    /// Adds the drafter in a folder: EAGLE-3, DFlash, Gemma 4's assistant, or a model with the same
    /// vocabulary. A model with random weights gets a drafter with random weights.
    pub fn with_drafter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let mut files = ModelFiles::settings_of(folder.as_ref())?;
        if self.seed.is_none() {
            files.tensors = map_tensors(folder.as_ref())?;
        }
        let spec = self.describe_drafter(&mut files)?;
        self.with_described_drafter(files, spec)
    }

    /// Refuses a drafter that does not fit by its `config.json` alone.
    pub fn check_drafter(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.describe_drafter(&mut ModelFiles::settings_of(folder.as_ref())?).map(drop)
    }

    /// Its drafter. One that has a [`drafting`](DecoderSpec::drafting) cannot run alone.
    pub fn drafter(&self) -> Option<&Self> {
        self.drafter.as_deref()
    }

    /// The ids in one of a drafter's tables. Beside random weights they count from 0.
    pub fn tokens(&self, table: &TokenTable) -> Result<Vec<u32>> {
        if self.seed.is_some() {
            return Ok((0..table.len as u32).collect());
        }
        let (name, tensor) = self.find(&table.name)?;
        if tensor.shape != [table.len] {
            let (expected, actual) = (vec![table.len], tensor.shape.clone());
            return Err(Error::TensorShape { name: name.clone(), expected, actual });
        }
        let vocabulary = self.spec.vocabulary;
        let token = |(stored, index): (i64, i64)| {
            let token = stored.saturating_add(if table.is_relative { index } else { 0 });
            let reason = || format!("names token {token}, but the model has {vocabulary}");
            (u32::try_from(token).ok().filter(|&token| (token as usize) < vocabulary))
                .ok_or_else(|| Error::Contradiction { name: name.clone(), reason: reason() })
        };
        tensor.integers(name)?.into_iter().zip(0..).map(token).collect()
    }

    fn describe_drafter(&self, files: &mut ModelFiles) -> Result<DecoderSpec> {
        match family::drafter(files, &self.spec)? {
            Some(spec) => Ok(spec),
            None => built_in(files).and_then(|spec| spec.check().map(|()| spec)),
        }
    }

    fn with_described_drafter(self, files: ModelFiles, spec: DecoderSpec) -> Result<Self> {
        let drafter = match self.seed {
            Some(seed) => Self::made_up(files, spec, !seed)?,
            None => Self::stored(files, spec)?,
        };
        match drafter.spec.drafting() {
            Some(spec) => spec.token_tables().try_for_each(|it| drafter.tokens(it).map(drop))?,
            None => self.check_vocabulary(&drafter)?,
        }
        Ok(Self { drafter: Some(drafter.into()), ..self })
    }

    /// Models of one family may pad a vocabulary differently.
    fn check_vocabulary(&self, drafter: &Self) -> Result<()> {
        let (own, theirs) = (self.spec.vocabulary, drafter.spec.vocabulary);
        let tokenizers = self.tokenizer_vocabulary().zip(drafter.tokenizer_vocabulary());
        let reason = match tokenizers.unwrap_or((own, theirs)) {
            _ if drafter.spec.lacks_head => "it has no head".into(),
            (own, theirs) if own != theirs => {
                format!("it has {theirs} tokens, and the model {own}")
            }
            _ => return Ok(()),
        };
        Err(Error::DrafterMismatch { reason })
    }
}
