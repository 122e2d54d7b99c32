//! What the converter does to a tensor beside renaming it, and how that is undone.

use super::container::Entry;
use crate::config::{Config, MAX_CONTEXT};
use crate::ggml::{Order, Rows};
use crate::weights::Tensor;
use crate::{Error, Result};

/// Far above any published model, and low enough that no product of sizes overflows.
const MAX_SIZE: usize = 1 << 12;

#[derive(Clone, Copy)]
pub(super) enum Change {
    /// The two halves of each head are interleaved, so that RoPE turns neighbours.
    Paired,
    /// The 1 that a norm adds to its weights is among them.
    PlusOne,
    /// A logarithm has become its number, negated.
    NegatedExponential,
    /// It may have lost an axis of length 1 before its last. It had so many.
    Squeezed(usize),
    /// The first value head of every key head comes first, then every second one, and so on.
    ValueHeads(Heads),
    /// Each matrix of a stack has the rows of two.
    Joined,
    /// The rows of two matrices take turns, with those of one key head each.
    JoinedByKeyHead,
}

/// Where a tensor has its value heads.
#[derive(Clone, Copy)]
pub(super) enum Heads {
    /// Each is one output.
    Numbers,
    Outputs,
    /// Among the outputs, behind the queries and the keys.
    Channels,
    Inputs,
}

/// A stored tensor, while its changes are undone.
pub(super) struct Undoing<'a> {
    name: &'a str,
    config: &'a Config,
    shape: Vec<usize>,
    rows: Rows,
}

impl<'a> Undoing<'a> {
    /// The tensor as it was. Where two were joined, its first axis tells them apart.
    pub(super) fn all(
        name: &'a str,
        entry: &Entry,
        changes: &[Change],
        config: &'a Config,
    ) -> Result<Tensor> {
        let mut undoing = Self { name, config, shape: entry.shape.clone(), rows: entry.rows };
        changes.iter().try_for_each(|&change| undoing.undo(change))?;
        Ok(entry.tensor(undoing.shape, undoing.rows))
    }

    fn undo(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Paired => return self.unpair(),
            Change::PlusOne => self.rows.restore = Some(|weight| weight - 1.0),
            Change::NegatedExponential => self.rows.restore = Some(|rate| (-rate).ln()),
            Change::Squeezed(axes) if self.shape.len() + 1 == axes => {
                self.shape.insert(axes - 2, 1)
            }
            Change::Squeezed(_) => {}
            Change::ValueHeads(heads) => return self.regroup(heads),
            Change::Joined => return self.separate(self.shape[self.row_axis()?] / 2),
            Change::JoinedByKeyHead => return self.separate(self.head_grid()?[1]),
        }
        Ok(())
    }

    fn unpair(&mut self) -> Result<()> {
        const SHARE: &str = "partial_rotary_factor";
        if self.config.get(SHARE).is_some() {
            return Err(self.config.unsupported(SHARE, "this architecture turns whole heads"));
        }
        let pairs = self.config.required_size("head_dim", MAX_CONTEXT)? / 2;
        self.order_outputs(Order { first: 0, run: 1, grid: [2, pairs] })
    }

    fn regroup(&mut self, heads: Heads) -> Result<()> {
        let size = |key| self.config.required_size(key, MAX_SIZE);
        let (grid, run) = (self.head_grid()?, size("linear_value_head_dim")?);
        let keys = grid[0] * size("linear_key_head_dim")?;
        match heads {
            _ if grid.contains(&1) => Ok(()),
            Heads::Numbers => self.order_outputs(Order { first: 0, run: 1, grid }),
            Heads::Outputs => self.order_outputs(Order { first: 0, run, grid }),
            Heads::Channels => self.order_outputs(Order { first: 2 * keys, run, grid }),
            Heads::Inputs => self.order_columns(Order { first: 0, run, grid }),
        }
    }

    /// Gathers every second run of `run` rows behind the others.
    fn separate(&mut self, run: usize) -> Result<()> {
        let (axis, pair) = (self.row_axis()?, 2 * run);
        if !self.shape[axis].is_multiple_of(pair) {
            return Err(self.misfit());
        }
        self.order_outputs(Order { first: 0, run, grid: [2, self.row_count() / pair] })?;
        self.shape[axis] /= 2;
        self.shape.insert(0, 2);
        Ok(())
    }

    /// Those of a vector are its columns.
    fn order_outputs(&mut self, order: Order) -> Result<()> {
        if self.shape.len() == 1 {
            return self.order_columns(order);
        }
        self.rows.row_order = Some(order);
        if order.fits(self.row_count()) { Ok(()) } else { Err(self.misfit()) }
    }

    fn order_columns(&mut self, order: Order) -> Result<()> {
        self.rows.column_order = Some(order);
        if order.fits(self.rows.columns) { Ok(()) } else { Err(self.misfit()) }
    }

    /// The key heads, and the value heads of each.
    fn head_grid(&self) -> Result<[usize; 2]> {
        let size = |key| self.config.required_size(key, MAX_SIZE);
        let key_heads = size("linear_num_key_heads")?;
        Ok([key_heads, size("linear_num_value_heads")? / key_heads])
    }

    fn row_axis(&self) -> Result<usize> {
        self.shape.len().checked_sub(2).ok_or_else(|| self.misfit())
    }

    fn row_count(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    fn misfit(&self) -> Error {
        let reason = format!("has shape {:?}, which contradicts the file's metadata", self.shape);
        Error::Contradiction { name: self.name.into(), reason }
    }
}
