//! What bans and biases the tokens of one answer.

use super::callback::{contain, guard};
use super::request::{Constraint, RequestOptions};
use crate::backend::{Bias, Limits, MAX_BIASES, TokenMask, check_biases};
use crate::error::{Error, Result};

pub(super) struct Rules {
    pub biases: Vec<Bias>,
    /// The tokens that are never banned, unless that is all of them.
    fixed: Option<TokenMask>,
    constraint: Option<Box<dyn Constraint>>,
    /// The constraint's latest mask, within the fixed one.
    constrained: Option<TokenMask>,
    /// The chosen tokens, until the constraint has taken them.
    pending: Vec<u32>,
}

impl Rules {
    /// Takes them out of `options`, for an answer that ends after `max_tokens` and has no id from
    /// `vocabulary` on.
    pub fn take(
        options: &mut RequestOptions,
        prompt_length: usize,
        max_tokens: Option<usize>,
        vocabulary: usize,
        limits: &Limits,
    ) -> Result<Self> {
        let mut biases = std::mem::take(&mut options.biases);
        biases.extend(length_biases(options, prompt_length, max_tokens, limits));
        biases.iter().try_for_each(|bias| bias.check(limits.vocabulary))?;

        let mut banned: Vec<_> = (vocabulary as u32..limits.sampled_vocabulary as u32).collect();
        if biases.len() > MAX_BIASES {
            banned.extend(biases.extract_if(.., |bias| bias.is_plain_ban()).map(|ban| ban.token()));
        }
        check_biases(&biases, limits.vocabulary)?;
        let fixed = (!banned.is_empty()).then(|| {
            let mut mask = TokenMask::all(limits.sampled_vocabulary);
            banned.into_iter().for_each(|token| mask.forbid(token));
            mask
        });
        let mut constraint = options.constraint.take();
        if let Some(constraint) = &mut constraint {
            contain("constraint", || constraint.begin(limits.sampled_vocabulary))?;
        }
        let mut rules = Self { biases, fixed, constraint, constrained: None, pending: Vec::new() };
        rules.fetch_mask(limits).map(|()| rules)
    }

    /// Whether the next mask depends on the last token.
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    pub fn allowed(&self) -> Option<&TokenMask> {
        self.constrained.as_ref().or(self.fixed.as_ref())
    }

    /// Keeps the token that was chosen for [`advance`](Self::advance).
    pub fn note(&mut self, token: u32) {
        self.pending.extend(self.constraint.is_some().then_some(token));
    }

    pub fn is_behind(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Works out the mask that follows the noted tokens.
    pub fn advance(&mut self, limits: &Limits) -> Result<()> {
        let Some(constraint) = &mut self.constraint else { return Ok(()) };
        guard("constraint", || {
            self.pending.drain(..).try_for_each(|token| constraint.advance(token))
        })?;
        self.fetch_mask(limits)
    }

    /// The mask after each draft, as far as the answer could go on. `None` if the constraint cannot tell.
    pub fn look_ahead(&mut self, drafts: &[u32], limits: &Limits) -> Option<Vec<TokenMask>> {
        let constraint = self.constraint.as_mut()?;
        let masks = contain("constraint", || constraint.look_ahead(drafts)).ok()??;
        Some(
            masks
                .into_iter()
                .take(drafts.len())
                .map_while(|mask| self.narrow(mask, limits).ok())
                .collect(),
        )
    }

    fn fetch_mask(&mut self, limits: &Limits) -> Result<()> {
        let Some(constraint) = &self.constraint else { return Ok(()) };
        let mask = guard("constraint", || Ok(constraint.allowed().clone()))?;
        self.constrained = Some(self.narrow(mask, limits)?);
        Ok(())
    }

    /// A mask is checked here, since a back end would refuse the whole step over it.
    fn narrow(&self, mut mask: TokenMask, limits: &Limits) -> Result<TokenMask> {
        limits.check_mask(&mask)?;
        self.fixed.iter().for_each(|fixed| mask.intersect(fixed));
        if mask.words().iter().all(|&word| word == 0) {
            return Err(Error::NothingAllowed);
        }
        Ok(mask)
    }
}

/// The settings that make an answer longer or shorter, as biases of the tokens that end it.
fn length_biases(
    options: &RequestOptions,
    prompt_length: usize,
    max_tokens: Option<usize>,
    limits: &Limits,
) -> Vec<Bias> {
    let min_tokens = options.min_tokens.max(options.min_length.saturating_sub(prompt_length));
    let mut biases = Vec::new();
    for &stop in options.stop_tokens.iter().filter(|&&stop| (stop as usize) < limits.vocabulary) {
        biases.extend((min_tokens > 0).then(|| Bias::ban(stop).with_positions(0..min_tokens)));
        let decay = |(start, factor)| Bias::growing(stop, factor).with_positions(start..usize::MAX);
        biases.extend(options.length_decay.map(decay));
    }
    let last = |(token, count)| Bias::force(token).with_positions(count - 1..count);
    biases.extend(options.last_token.zip(max_tokens.filter(|&count| count > 0)).map(last));
    biases
}
