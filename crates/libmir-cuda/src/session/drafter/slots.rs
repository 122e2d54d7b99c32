//! Takes a drafter's guesses to their places among a step's tokens.

use std::fmt;
use std::sync::Arc;

use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Guesses, HeadTokens, Placement};

use crate::error::Result;
use crate::model::CudaModel;
use crate::session::lists::Lists;
use crate::session::peers::Peers;
use crate::session::shape::Shape;

/// Gets the logits of each pass.
pub(in crate::session) type Observer<'a> = &'a mut dyn FnMut(&DeviceBuffer<bf16>) -> Result<()>;

#[derive(Debug)]
pub(in crate::session) struct Placer {
    stream: Stream,
    guesses: Guesses,
    vocabulary: u32,
    is_block: bool,
    peers: Option<Arc<Peers>>,
}

/// The places of a step's drafts, which a drafter fills in passes.
///
/// With a [`mask_token`](libmir_models::DrafterNeeds::mask_token) there is one pass, which has a guess for each row
/// of the tails. Otherwise each pass has a guess for each sequence: its next draft. Guesses that no draft needs
/// are left out.
pub struct DraftSlots<'a> {
    placer: &'a Placer,
    shape: Shape,
    lists: &'a Lists<DeviceBuffer<u32>>,
    pub(super) observe: Observer<'a>,
}

impl Placer {
    pub fn new(model: &CudaModel, peers: Option<Arc<Peers>>) -> Result<Self> {
        let backend = model.backend();
        Ok(Self {
            stream: backend.stream().clone(),
            guesses: Guesses::compile(backend.compiler())?,
            vocabulary: model.spec().vocabulary as u32,
            is_block: model.footprint().mask_token().is_some(),
            peers,
        })
    }

    /// Those of a step.
    pub fn slots<'a>(
        &'a self,
        shape: Shape,
        lists: &'a Lists<DeviceBuffer<u32>>,
        observe: Observer<'a>,
    ) -> DraftSlots<'a> {
        DraftSlots { placer: self, shape, lists, observe }
    }
}

impl DraftSlots<'_> {
    /// The number of passes.
    pub fn passes(&self) -> usize {
        self.shape.passes
    }

    /// For each guess of a `pass`, the row of the tails that it is made from: the row before its draft, or with a mask
    /// token the draft's own. That of a guess which is left out is no row.
    pub fn origins(&self, pass: usize) -> Result<DeviceBuffer<u32>> {
        let guesses = if self.placer.is_block { self.shape.choices } else { self.shape.sequences };
        Ok(self.lists.origins.view(pass.saturating_mul(guesses)..)?.view(..guesses)?)
    }

    /// Enqueues the entry of a pass's `guesses` among the tokens. They are tokens, or else rows of a `head`. One that
    /// stands for no token of the model gives token 0.
    pub fn fill(
        &mut self,
        pass: usize,
        guesses: &DeviceBuffer<u32>,
        head: Option<&HeadTokens>,
    ) -> Result<()> {
        let Self { placer, lists, .. } = *self;
        let agreed = placer.peers.as_ref().map(|it| it.agree_on(guesses)).transpose()?;
        let all_tokens = HeadTokens::First(placer.vocabulary);
        let mut placement = Placement {
            guesses: agreed.as_ref().unwrap_or(guesses),
            head: head.unwrap_or(&all_tokens),
            vocabulary: placer.vocabulary,
            tail_rows: &lists.tail_rows,
            tail_tokens: &mut lists.tail_tokens.view(..)?,
            tokens: &mut lists.tokens.view(..)?,
            origins: &self.origins(pass)?,
            distance: u32::from(!self.placer.is_block),
        };
        Ok(placer.guesses.place(&placer.stream, &mut placement)?)
    }
}

impl fmt::Debug for DraftSlots<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DraftSlots").field("passes", &self.passes()).finish_non_exhaustive()
    }
}
