//! The cells of the speed table, with what each is compared to.

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

#[derive(Deserialize)]
pub struct Column {
    pub title: String,
    #[serde(flatten)]
    pub workload: Workload,
}

/// What tells a row's cells apart, under the names that `mir bench` writes.
#[derive(Deserialize, PartialEq)]
pub struct Workload {
    pub phase: String,
    pub batch: usize,
    pub prompt: usize,
}

impl Workload {
    pub fn is_decode(&self) -> bool {
        self.phase == "decode"
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub name: String,
    pub model: String,
    pub weights: String,
    /// Tokens a second in each column, or empty.
    #[serde(default)]
    pub vllm: Vec<f64>,
    #[serde(default)]
    pub targets: Vec<f64>,
}

impl Table {
    pub fn parse(text: &str) -> Result<Self> {
        let table: Self = toml::from_str(text)?;
        let columns = table.columns.len();
        for Row { name, vllm, targets, .. } in &table.rows {
            for count in [vllm.len(), targets.len()] {
                let fits = count == 0 || count == columns;
                ensure!(fits, "row {name} has {count} figures for {columns} columns");
            }
        }
        Ok(table)
    }
}
