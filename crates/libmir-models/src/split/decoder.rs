//! Splits a decoder's layers and its vocabulary.

use super::cutter::{Cutter, Reason};
use crate::{DecoderSpec, PartSpec};

impl Cutter<'_> {
    pub(crate) fn decoder(&mut self, whole: &DecoderSpec) -> Result<DecoderSpec, Reason> {
        let (rank, ranks, vocabulary) = (self.rank, self.ranks, whole.vocabulary);
        let each = vocabulary.div_ceil(ranks);
        if each * (ranks - 1) >= vocabulary {
            return Err(format!("its {vocabulary} tokens leave none for the last rank"));
        }
        let tokens = rank * each..vocabulary.min((rank + 1) * each);
        let mut spec = self.layers(whole)?;
        let inputs = spec.layer_inputs.as_mut().map(|inputs| &mut inputs.table);
        for table in [&mut spec.embedding, &mut spec.head].into_iter().chain(inputs) {
            self.rows(table, tokens.clone());
        }
        Ok(DecoderSpec { part: Some(PartSpec { rank, ranks, tokens }), ..spec })
    }

    /// A drafter is small, so every rank runs all of it and makes the same drafts. It borrows from the
    /// `target`'s part, and is split only if it reads that part's keys and values.
    pub(crate) fn drafter(
        &mut self,
        whole: &DecoderSpec,
        target: &DecoderSpec,
    ) -> Result<DecoderSpec, Reason> {
        let mut spec = match whole.chain() {
            Some(chain) if chain.reads_target => {
                self.layers(whole).map_err(|reason| format!("in its drafter, {reason}"))?
            }
            _ => whole.clone(),
        };
        if whole.drafting().is_some_and(|it| it.borrows_embedding) {
            spec.embedding = target.embedding.clone();
        }
        if whole.drafting().is_some_and(|it| it.borrows_head) {
            spec.head = target.head.clone();
        }
        Ok(spec)
    }

    fn layers(&mut self, whole: &DecoderSpec) -> Result<DecoderSpec, Reason> {
        let mut spec = whole.clone();
        for layer in &mut spec.layers {
            self.mixer(&mut layer.mixer)?;
            self.feed_forward(&mut layer.feed_forward)?;
        }
        Ok(spec)
    }
}
