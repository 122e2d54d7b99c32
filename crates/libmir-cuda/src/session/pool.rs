//! The KV pool of a session.

use libmir_models::{LayerPlace, SessionPlan};
use libmir_runtime::backend::Limits;
use libmir_runtime::kv::PageCopy;
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Carried, KvPages, PageCopier, StatePages};

use super::coding::codings;
use crate::error::Result;
use crate::model::CudaModel;
use crate::plan::sizes::kv_storage;
use crate::prepared::{PagedKvCache, kv_layout};

#[derive(Debug)]
pub(super) enum LayerPages {
    Tokens(KvPages),
    States(StatePages),
}

#[derive(Debug)]
pub(super) struct KvPool {
    stream: Stream,
    limits: Limits,
    copier: PageCopier,
    /// The token ids, and then each shelf's keys and its values, and then any carried features. Each is a row of
    /// equal blocks.
    memory: Vec<DeviceBuffer<u32>>,
    /// Present if a drafter makes a chain.
    pub carried: Option<Carried>,
    /// Each layer's view of all blocks, which its steps use.
    pub layers: Vec<LayerPages>,
    /// Each attention layer's view of the whole pages.
    pub caches: Vec<PagedKvCache>,
}

impl KvPool {
    pub fn new(model: &CudaModel, plan: &SessionPlan) -> Result<Self> {
        let (backend, limits) = (model.backend(), *plan.limits());
        let (codings, slots) = (codings(model, &limits)?, limits.block_count() * limits.page_size);
        let token_bytes = plan.shelf_width() * limits.kv_element.bytes();
        let shelves =
            std::iter::repeat_n(slots * token_bytes / size_of::<u32>(), 2 * plan.shelves());
        let width = plan.carried_width();
        let memory =
            [slots].into_iter().chain(shelves).chain(width.map(|it| limits.block_count() * it / 2));
        let memory = memory.map(|words| backend.pool().allocate(backend.stream(), words));
        let memory = memory.collect::<Result<Vec<_>, _>>()?;
        let carried = width
            .zip(memory.last())
            .map(|(width, rows)| Result::<_>::Ok(Carried { rows: rows.cast()?, width }));
        let carried = carried.transpose()?;

        let (mut layers, mut caches) = (Vec::new(), Vec::new());
        let specs = model.footprint().cached_layers();
        for (layer, ((place, coding), spec)) in
            plan.places().iter().zip(codings).zip(specs).enumerate()
        {
            let &LayerPlace { group, column, shelf, first_head, .. } = place;
            let halves = |start| [1, 2].map(|half| memory[2 * shelf + half].cast()?.view(start..));
            let Some(shape) = spec.mixer.kv() else {
                let [even, odd] = halves(0);
                let pages = StatePages::within([even?, odd?], token_bytes * limits.page_size)?;
                layers.push(LayerPages::States(pages.with_first_column(column)));
                continue;
            };
            let view = |first_block: usize, count| {
                let spec = kv_storage(&limits, shape, count)?;
                let head_bytes = spec.key_size() * limits.kv_element.bytes();
                let start =
                    (first_block * token_bytes + first_head * head_bytes) * limits.page_size;
                let [keys, values] = halves(start);
                let pages =
                    KvPages::within(kv_layout(spec)?, [keys?, values?], token_bytes / head_bytes)?;
                Result::<_>::Ok((spec, pages.with_coding(coding)?))
            };
            layers.push(LayerPages::Tokens(view(0, limits.block_count())?.1.with_column(column)));
            let (spec, pages) =
                view(limits.block_of_page(0, group, column) as usize, limits.page_count)?;
            caches.push(PagedKvCache::new(backend, layer, spec, pages)?);
        }
        let (stream, copier) = (backend.stream().clone(), PageCopier::compile(backend.compiler())?);
        Ok(Self { stream, limits, copier, memory, carried, layers, caches })
    }

    /// The token in each slot of the first group's blocks.
    pub fn token_ids(&self) -> Result<DeviceBuffer<u32>> {
        Ok(self.memory[0].view(..)?)
    }

    pub fn bytes(&self) -> usize {
        self.memory.iter().map(DeviceBuffer::bytes).sum()
    }

    /// Enqueues copies of blocks.
    pub fn copy(&mut self, copies: impl IntoIterator<Item = PageCopy>) -> Result<()> {
        for PageCopy { from, to } in copies {
            self.copier.execute(
                &self.stream,
                &mut self.memory,
                self.limits.block_count(),
                from,
                to,
            )?;
        }
        Ok(())
    }

    /// Pairs each piece of `block` with its place in `exported`, which holds one block.
    pub fn pieces(
        &self,
        block: u32,
        exported: &DeviceBuffer<u32>,
    ) -> Result<Vec<[DeviceBuffer<u32>; 2]>> {
        self.limits.check_block(block)?;
        let (blocks, mut end) = (self.limits.block_count(), 0);
        let (expected, actual) = (self.bytes() / blocks / size_of::<u32>(), exported.len());
        if actual != expected {
            return Err(mircuda_ops::Error::Length { operand: "block", expected, actual }.into());
        }
        let pieces = self.memory.iter().map(|all| {
            let (words, start) = (all.len() / blocks, end);
            end += words;
            Ok([all.view(block as usize * words..)?.view(..words)?, exported.view(start..end)?])
        });
        pieces.collect()
    }
}
