//! The cells of the speed table, with what each is compared to.

use std::fmt;

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use serde::Deserialize;

/// A decode cell's title leaves out a prompt of this length.
const SHORT_PROMPT: usize = 128;
/// Marks figures from another release of vLLM than the table's.
pub const OTHER_RELEASE: &str = "†";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub vllm_release: String,
    pub columns: Vec<Workload>,
    pub rows: Vec<Row>,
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

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { phase, batch, prompt } = self;
        match (self.is_decode(), *prompt) {
            (true, SHORT_PROMPT) => write!(f, "{phase} {batch}"),
            (true, _) => write!(f, "{phase} {batch}, {}K", prompt / 1024),
            (false, _) => write!(f, "{phase} {}", HumanCount(*prompt as u64)),
        }
    }
}

/// A flag of `mir` that changes the kernels.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Deterministic,
    Portable,
    Fp8Kv,
}

impl Mode {
    pub fn flag(self) -> &'static str {
        match self {
            Self::Deterministic => "--deterministic",
            Self::Portable => "--portable-kernels",
            Self::Fp8Kv => "--kv-dtype fp8",
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub name: String,
    pub model: String,
    pub weights: String,
    /// A row with a mode has none of the columns.
    pub mode: Option<Mode>,
    /// Its cells beyond the columns.
    #[serde(default)]
    pub cells: Vec<Workload>,
    /// Tokens a second in each column, NaN where there is no figure, or empty.
    #[serde(default)]
    vllm: Vec<f64>,
    /// Their release, if it is not the table's.
    pub vllm_release: Option<String>,
    /// Tokens a second in the first column, if a step only read its bytes.
    pub floor: Option<f64>,
}

impl Row {
    pub fn title(&self) -> String {
        format!("{}, {}", self.model, self.weights)
    }

    pub fn has_vllm(&self) -> bool {
        !self.vllm.is_empty()
    }

    pub fn vllm(&self, column: usize) -> Option<f64> {
        self.vllm.get(column).copied().filter(|figure| !figure.is_nan())
    }

    pub fn release_mark(&self) -> &'static str {
        if self.vllm_release.is_some() { OTHER_RELEASE } else { "" }
    }
}

impl Table {
    pub fn parse(text: &str) -> Result<Self> {
        let table: Self = toml::from_str(text)?;
        for Row { name, vllm, mode, .. } in &table.rows {
            let (count, columns) = (vllm.len(), mode.map_or(table.columns.len(), |_| 0));
            let fits = count == 0 || count == columns;
            ensure!(fits, "row {name} has {count} figures for {columns} columns");
        }
        Ok(table)
    }

    /// The rows that have the columns.
    pub fn main_rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.mode.is_none())
    }

    /// All cells of `row`, its columns first.
    pub fn workloads<'a>(&'a self, row: &'a Row) -> impl Iterator<Item = &'a Workload> {
        self.columns.iter().filter(|_| row.mode.is_none()).chain(&row.cells)
    }

    /// What the mark of another release stands for, if a row has it.
    pub fn other_releases(&self) -> Option<String> {
        let mut releases =
            Vec::from_iter(self.rows.iter().filter_map(|it| it.vllm_release.as_deref()));
        releases.sort_unstable();
        releases.dedup();
        (!releases.is_empty()).then(|| format!("{OTHER_RELEASE} vLLM {}", releases.join(" or ")))
    }
}
