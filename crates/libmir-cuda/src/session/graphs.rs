//! The graphs that a lane keeps.

use std::collections::hash_map::Entry;

use mircuda::Graph;
use rustc_hash::FxHashMap;

use super::shape::Shape;
use crate::error::Result;

/// Steps with drafts have far more shapes than a session's reserve of memory has room for.
const MAX_WITH_DRAFTS: usize = 48;
/// So such a shape first runs this often without a graph, which for a small model loses what a capture takes.
const RUNS_WITHOUT: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Graphs {
    graphs: FxHashMap<Shape, Graph>,
    /// How often each shape with drafts has come, since those graphs were last dropped.
    runs: FxHashMap<Shape, usize>,
}

impl Graphs {
    /// Notes a step.
    pub fn is_worth_one(&mut self, shape: Shape) -> bool {
        if !shape.is_short() || !shape.has_drafts() {
            return shape.is_short();
        }
        *self.runs.entry(shape).and_modify(|runs| *runs += 1).or_insert(1) > RUNS_WITHOUT
    }

    pub fn get(&mut self, shape: Shape, capture: impl FnOnce() -> Result<Graph>) -> Result<&Graph> {
        let is_full = || self.graphs.keys().filter(|it| it.has_drafts()).count() >= MAX_WITH_DRAFTS;
        if !self.graphs.contains_key(&shape) && is_full() {
            self.graphs.retain(|shape, _| !shape.has_drafts());
            self.runs.retain(|known, _| *known == shape);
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
        self.runs.insert(shape, RUNS_WITHOUT);
    }
}
