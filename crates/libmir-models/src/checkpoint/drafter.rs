//! A second decoder, which guesses the first one's tokens.

use std::path::Path;
use std::sync::Arc;

use super::Checkpoint;
use crate::family::{self, built_in};
use crate::quantized::Quantized;
use crate::spec::Role;
use crate::{DecoderSpec, Encoding, Error, ModelFiles, Quantization, Result, TokenTable};

/// No checkpoint has a tensor of this name.
const QUANTIZED_HEAD: &str = "the drafter's quantized head";

impl Checkpoint {
    /// Adds the checkpoint's own head for multi-token prediction as its drafter.
    ///
    /// Fails with [`Error::NoDraftHead`] if it has none.
    pub fn with_own_drafter(self) -> Result<Self> {
        self.check_whole("add a drafter to")?;
        let spec = family::draft_head(&self.files, &self.spec, self.seed.is_some())?;
        let files = ModelFiles::clone(&self.files);
        self.with_described_drafter(files, spec)
    }

    /// Adds the drafter in a folder: EAGLE-3, DFlash, Gemma 4's assistant, or a model with the same
    /// vocabulary. A model with random weights gets a drafter with random weights.
    pub fn with_drafter(self, folder: impl AsRef<Path>) -> Result<Self> {
        let mut files = match self.seed {
            Some(_) => ModelFiles::settings_of(folder.as_ref())?,
            None => ModelFiles::open(folder)?,
        };
        let spec = self.describe_drafter(&mut files)?;
        self.with_described_drafter(files, spec)
    }

    /// The same without any drafter.
    #[must_use]
    pub fn without_drafter(self) -> Self {
        Self { drafter: None, ..self }
    }

    /// [Quantizes](Self::quantize) any drafter, unless that is stored quantized.
    pub fn quantize_drafter(self, format: Quantization) -> Result<Self> {
        let dense = self.drafter().filter(|drafter| drafter.quantized.is_empty()).cloned();
        let Some(drafter) = dense else { return Ok(self) };
        Ok(Self { drafter: Some(drafter.quantize(format)?.into()), ..self })
    }

    /// Gives any drafter a copy in 4 bits of the head that it uses, if that is dense and larger than its
    /// projections together. Its passes are then much faster, and a few of its drafts worse.
    pub fn with_quantized_draft_head(self) -> Result<Self> {
        self.check_whole("copy the head of")?;
        let Some(mut drafter) = self.drafter().cloned() else { return Ok(self) };
        let is_borrowed = drafter.spec.drafting().is_some_and(|it| it.borrows_head);
        let (owner, head) = (if is_borrowed { &self } else { &drafter }, &drafter.spec.head);
        let encoding = Quantization::DRAFT_HEAD.encoding(head.columns);
        let projections =
            drafter.spec.matrices_with_roles().filter(|(_, role)| *role == Role::Projection);
        let others = projections
            .map(|(it, _)| Ok(drafter.matrix(it)?.packed_bytes()))
            .sum::<Result<u64>>()?;
        let stored = owner.matrix(head)?;
        if stored.encoding() != Encoding::Dense
            || encoding == Encoding::Dense
            || stored.packed_bytes() <= others
        {
            return Ok(self);
        }
        let quantized = Quantized::from_dense(head, encoding, owner.find(&head.name)?.1);
        Arc::make_mut(&mut drafter.quantized).insert(QUANTIZED_HEAD.into(), quantized);
        let spec = Arc::make_mut(&mut drafter.spec);
        spec.head.name = QUANTIZED_HEAD.into();
        spec.drafting.iter_mut().for_each(|drafting| drafting.borrows_head = false);
        Ok(Self { drafter: Some(drafter.into()), ..self })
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
        self.check_whole("add a drafter to")?;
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
        let drafter = Self { rounds_inputs: self.rounds_inputs, ..drafter };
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
