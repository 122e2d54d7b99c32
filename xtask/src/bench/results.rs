//! The latest measurement of each cell.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::cell::Cell;
use super::table::{Row, Table, Workload};

pub struct Results<'a> {
    pub table: &'a Table,
    /// By row and place in the row, each with the line that it came from.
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
        let (index, row) = (self.table.rows.iter().enumerate().find(|(_, it)| it.name == cell.row))
            .with_context(|| format!("the table has no row {}", cell.row))?;
        cell.check_method(row.mode)?;
        let Workload { phase, batch, prompt } = &cell.workload;
        let place = (self.table.workloads(row).position(|it| *it == cell.workload))
            .with_context(|| format!("{} has no {phase} of {batch} x {prompt} tokens", row.name))?;
        self.cells.insert((index, place), (cell, line));
        Ok(())
    }

    pub fn cell(&self, row: &Row, workload: &Workload) -> Option<&Cell> {
        self.cells().find(|cell| cell.row == row.name && cell.workload == *workload)
    }

    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.cells.values().map(|(cell, _)| cell)
    }

    pub fn speed(&self, row: &Row, workload: &Workload) -> Option<f64> {
        self.cell(row, workload).map(|cell| cell.tokens_per_second)
    }

    /// Our speed as a multiple of vLLM's, where both are known.
    pub fn speedup(&self, row: &Row, column: usize) -> Option<f64> {
        Some(self.speed(row, &self.table.columns[column])? / row.vllm(column)?)
    }

    /// The speed in a row's mode, as a share of that of the same model and weights without it.
    pub fn share_of_default(&self, row: &Row, workload: &Workload) -> Option<f64> {
        let default = row.mode.and(self.table.main_rows().find(|it| it.title() == row.title()))?;
        Some(self.speed(row, workload)? / self.speed(default, workload)?)
    }

    /// The lines, in the order of the table.
    pub fn lines(&self) -> String {
        self.cells.values().map(|(_, line)| format!("{line}\n")).collect()
    }
}
