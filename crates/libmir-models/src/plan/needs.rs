//! What a session must provide for its drafter.

use libmir_runtime::Error;
use libmir_runtime::backend::MAX_DRAFTS;

use crate::spec::DecoderSpec;

/// What a drafter needs of the session that it runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DrafterNeeds {
    /// The most drafts that it makes for a sequence in a step.
    pub max_drafts: usize,
    /// If it guesses all drafts in one pass, the token that stands for them meanwhile. Otherwise each has a pass.
    pub mask_token: Option<u32>,
    /// If it reads the model's residual stream, the most layers after which it does.
    pub last_tap: Option<usize>,
    /// The BF16 elements that it keeps with each page, if any: an even number. They are shared, copied and
    /// freed with the page.
    pub carried_width: Option<usize>,
}

impl DrafterNeeds {
    /// Those of lookup, which is the drafter of a model that has no other.
    pub const LOOKUP: Self = Self::new(MAX_DRAFTS).with_mask_token(0);

    /// Those of a drafter that sees only tokens, and makes one draft in each pass.
    pub const fn new(max_drafts: usize) -> Self {
        Self { max_drafts, mask_token: None, last_tap: None, carried_width: None }
    }

    /// Those of a checkpoint's `drafter`, for its `target`.
    pub fn of(drafter: &DecoderSpec, target: &DecoderSpec) -> Self {
        let taps = drafter.drafting().map(|it| it.taps.iter().copied().max());
        Self {
            max_drafts: drafter.block().map_or(MAX_DRAFTS, |block| block.size - 1),
            mask_token: drafter.block().map(|block| block.mask_token),
            last_tap: taps.map(|last| last.unwrap_or(target.layers.len())),
            carried_width: drafter.chain().map(|_| drafter.embedding.columns),
        }
    }

    /// Sets [`mask_token`](Self::mask_token).
    #[must_use]
    pub const fn with_mask_token(self, token: u32) -> Self {
        Self { mask_token: Some(token), ..self }
    }

    /// Sets [`last_tap`](Self::last_tap).
    #[must_use]
    pub const fn with_last_tap(self, layers: usize) -> Self {
        Self { last_tap: Some(layers), ..self }
    }

    /// Sets [`carried_width`](Self::carried_width).
    #[must_use]
    pub const fn with_carried_width(self, elements: usize) -> Self {
        Self { carried_width: Some(elements), ..self }
    }

    /// Refuses what a session of `target` cannot provide.
    pub fn check(&self, target: &DecoderSpec) -> Result<(), Error> {
        let require = |name, value: Option<usize>, is_valid: &dyn Fn(usize) -> bool, expected| {
            let refusal =
                |value: usize| Error::InvalidSetting { name, value: value.to_string(), expected };
            value.filter(|&it| !is_valid(it)).map(refusal).map_or(Ok(()), Err)
        };
        let (token, layers) = (self.mask_token.map(|it| it as usize), target.layers.len());
        let is_width = |it: usize| it.is_multiple_of(2) && (2..=1 << 30).contains(&it);
        require("max_drafts", Some(self.max_drafts), &|it| it > 0, "at least 1")?;
        require("mask_token", token, &|it| it < target.vocabulary, "a token of the model")?;
        require("last_tap", self.last_tap, &|it| it <= layers, "at most the model's layers")?;
        require("carried_width", self.carried_width, &is_width, "even, from 2 to 2^30")
    }
}
