//! The latest measurement of each cell.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::table::{Table, Workload};

/// After a prompt of 128 tokens, they make a mean context of 256.
const DECODE_STEPS: usize = 256;

/// A line of `bench/run`.
#[derive(Deserialize)]
pub struct Cell {
    row: String,
    #[serde(flatten)]
    workload: Workload,
    generate: usize,
    pub tokens_per_second: f64,
    pub bytes_per_step: Option<f64>,
    pub share_of_read: Option<f64>,
    pub experts_per_step: Option<f64>,
    pub device: String,
    pub read_bytes_per_second: f64,
    kernels: String,
    kv_dtype: String,
    greedy: bool,
    deterministic: bool,
    #[serde(default)]
    speculative: bool,
}

impl Cell {
    fn check_method(&self) -> Result<()> {
        let Self { kernels, kv_dtype, generate, .. } = self;
        ensure!(kernels == "tuned", "the table is of the tuned kernels, not the {kernels} ones");
        ensure!(kv_dtype == "bf16", "the table is of BF16 KV, not {kv_dtype}");
        ensure!(self.greedy, "the table is of greedy steps");
        ensure!(!self.deterministic, "the table is measured without --deterministic");
        ensure!(!self.speculative, "the table is measured without --speculate");
        let is_whole = !self.workload.is_decode() || *generate == DECODE_STEPS;
        ensure!(is_whole, "the table is of {DECODE_STEPS} decode steps, not {generate}");
        Ok(())
    }
}

pub struct Results<'a> {
    pub table: &'a Table,
    /// By row and column, each with the line that it came from.
    cells: BTreeMap<(usize, usize), (Cell, &'a str)>,
}

impl<'a> Results<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self { table, cells: BTreeMap::new() }
    }

    pub fn add(&mut self, lines: &'a str) -> Result<()> {
        let mut lines = (1..).zip(lines.lines()).filter(|(_, line)| !line.trim().is_empty());
        lines.try_for_each(|(number, line)| self.add_line(line).context(format!("line {number}")))
    }

    fn add_line(&mut self, line: &'a str) -> Result<()> {
        let cell: Cell = serde_json::from_str(line)?;
        cell.check_method()?;
        let Workload { phase, batch, prompt } = &cell.workload;
        let row = (self.table.rows.iter().position(|row| row.name == cell.row))
            .with_context(|| format!("the table has no row {}", cell.row))?;
        let column = (self.table.columns.iter().position(|it| it.workload == cell.workload))
            .with_context(|| format!("the table has no {phase} of {batch} x {prompt} tokens"))?;
        self.cells.insert((row, column), (cell, line));
        Ok(())
    }

    pub fn cell(&self, row: usize, column: usize) -> Option<&Cell> {
        self.cells.get(&(row, column)).map(|(cell, _)| cell)
    }

    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.cells.values().map(|(cell, _)| cell)
    }

    /// Our speed as a multiple of vLLM's, where both are known.
    pub fn speedup(&self, row: usize, column: usize) -> Option<f64> {
        Some(self.cell(row, column)?.tokens_per_second / self.table.rows[row].vllm.get(column)?)
    }

    /// The lines, in the order of the table.
    pub fn lines(&self) -> String {
        self.cells.values().map(|(_, line)| format!("{line}\n")).collect()
    }
}
