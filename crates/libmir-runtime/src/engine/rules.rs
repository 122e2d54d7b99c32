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
    /// The chosen token, until the constraint has taken it.
    pending: Option<u32>,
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
        let mut rules = Self { biases, fixed, constraint, constrained: None, pending: None };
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
        self.pending = self.is_constrained().then_some(token);
    }

    pub fn is_behind(&self) -> bool {
        self.pending.is_some()
    }

    /// Works out the mask that follows the noted token.
    pub fn advance(&mut self, limits: &Limits) -> Result<()> {
        let Some((constraint, token)) = self.constraint.as_mut().zip(self.pending.take()) else {
            return Ok(());
        };
        guard("constraint", || constraint.advance(token))?;
        self.fetch_mask(limits)
    }

    /// A mask is checked here, since a back end would refuse the whole step over it.
    fn fetch_mask(&mut self, limits: &Limits) -> Result<()> {
        let Some(constraint) = &self.constraint else { return Ok(()) };
        let mut mask = guard("constraint", || Ok(constraint.allowed().clone()))?;
        limits.check_mask(&mask)?;
        self.fixed.iter().for_each(|fixed| mask.intersect(fixed));
        if mask.words().iter().all(|&word| word == 0) {
            return Err(Error::NothingAllowed);
        }
        self.constrained = Some(mask);
        Ok(())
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
