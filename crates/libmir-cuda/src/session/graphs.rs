//! The graphs that a lane keeps.

use std::collections::hash_map::Entry;

use mircuda::Graph;
use rustc_hash::{FxHashMap, FxHashSet};

use super::shape::Shape;
use crate::error::Result;

/// Steps with drafts have far more shapes than a session's reserve of memory has room for.
const MAX_WITH_DRAFTS: usize = 48;

#[derive(Debug, Default)]
pub(super) struct Graphs {
    graphs: FxHashMap<Shape, Graph>,
    /// The shapes with drafts that have come, since those graphs were last dropped.
    seen: FxHashSet<Shape>,
}

impl Graphs {
    /// Notes a step. One with drafts gets a graph only when its shape comes again.
    pub fn is_worth_one(&mut self, shape: Shape) -> bool {
        shape.is_short() && (!shape.has_drafts() || !self.seen.insert(shape))
    }

    pub fn get(&mut self, shape: Shape, capture: impl FnOnce() -> Result<Graph>) -> Result<&Graph> {
        let is_full = || self.graphs.keys().filter(|it| it.has_drafts()).count() >= MAX_WITH_DRAFTS;
        if !self.graphs.contains_key(&shape) && is_full() {
            self.graphs.retain(|shape, _| !shape.has_drafts());
            self.seen = FxHashSet::from_iter([shape]);
        }
        Ok(match self.graphs.entry(shape) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                tracing::debug!(?shape, "capturing a decode graph");
                entry.insert(capture()?)
            }
        })
    }

    /// Has the next step of this shape capture its graph.
    pub fn forget(&mut self, shape: Shape) {
        self.graphs.remove(&shape);
        self.seen.insert(shape);
    }
}
