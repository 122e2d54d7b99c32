//! Layers that read the keys and values of an earlier one.

use super::{Layer, MAX_LAYERS};
use crate::{AttentionSpec, Result};

impl Layer<'_> {
    /// Its attention, with all that describes keys and values taken from the layer that has them.
    pub(super) fn attention(&self) -> Result<AttentionSpec> {
        let own = self.own_attention()?;
        let Some((first, key)) = self.first_sharer()? else { return Ok(own) };
        let windows = self.model.windows()?;
        let lender = windows[..first].iter().rposition(|&window| window == self.window);
        let theirs = lender.map(|index| Layer { index, ..*self }.own_attention()).transpose()?;
        let sizes = |spec: &AttentionSpec| (spec.kv_heads, spec.head_size);
        let Some(theirs) = theirs.filter(|theirs| sizes(theirs) == sizes(&own)) else {
            let expected =
                format!("few enough to leave layer {} an earlier one of its kind", self.index);
            return Err(self.model.config.invalid(key, expected));
        };
        let AttentionSpec { key, value, key_norm, .. } = theirs;
        Ok(AttentionSpec { shares: lender, key, value, key_norm, ..own })
    }

    /// How many times as wide as the usual one its MLP is.
    pub(super) fn mlp_factor(&self) -> Result<usize> {
        let Some(sharing) = &self.model.family.sharing else { return Ok(1) };
        let is_double = self.first_sharer()?.is_some() && self.model.is_on(sharing.double_mlp)?;
        Ok(if is_double { 2 } else { 1 })
    }

    /// If this layer shares: the first that does, and the setting that says so.
    fn first_sharer(&self) -> Result<Option<(usize, &'static str)>> {
        let Some(sharing) = &self.model.family.sharing else { return Ok(None) };
        let config = &self.model.config;
        let count = config.required_size("num_hidden_layers", MAX_LAYERS)?;
        let first = count - config.whole(sharing.layers, 0, count - 1)?.unwrap_or(0);
        Ok((self.index >= first).then_some((first, sharing.layers)))
    }
}
