//! Measures the speed table, and writes it into the documentation.

mod cell;
mod chart;
mod markdown;
mod results;
mod table;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cargo_metadata::Metadata;

use self::results::Results;
use self::table::Table;
use crate::gpu;

const RUNNER: &str = "bench/run";
const TABLE: &str = "bench/table.toml";
const RESULTS: &str = "bench/results.jsonl";
const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/speed.svg";

/// Measures the named rows, or all. Those that succeed are kept even if another fails.
pub fn measure(workspace: &Metadata, rows: &[String]) -> Result<()> {
    let root = workspace.workspace_root.as_std_path();
    let mut runner = Command::new(root.join(RUNNER));
    runner.args(rows).env("MIR", gpu::build_mir(workspace)?).stderr(Stdio::inherit());
    let output = runner.output().with_context(|| format!("cannot start {RUNNER}"))?;
    if !output.stdout.is_empty() {
        publish(root, vec![(RUNNER.into(), String::from_utf8(output.stdout)?)])?;
    }
    ensure!(output.status.success(), "{RUNNER} failed ({})", output.status);
    Ok(())
}

/// Takes the lines that the runner wrote elsewhere.
pub fn import(root: &Path, files: &[PathBuf]) -> Result<()> {
    let sources = files.iter().map(|file| Ok((file.clone(), read(file)?)));
    publish(root, sources.collect::<Result<_>>()?)
}

/// Adds each source's lines to the kept ones. Nothing is written unless all are valid.
fn publish(root: &Path, mut sources: Vec<(PathBuf, String)>) -> Result<()> {
    let table = Table::parse(&read(&root.join(TABLE))?).context(TABLE)?;
    if root.join(RESULTS).exists() {
        sources.insert(0, (RESULTS.into(), read(&root.join(RESULTS))?));
    }
    let mut results = Results::new(&table);
    for (name, lines) in &sources {
        results.add(lines).with_context(|| name.display().to_string())?;
    }
    ensure!(results.cells().next().is_some(), "there are no measurements");

    let page = markdown::splice(&read(&root.join(PAGE))?, &results).context(PAGE)?;
    for (path, text) in [(RESULTS, results.lines()), (PAGE, page), (CHART, chart::draw(&results)?)]
    {
        fs::write(root.join(path), text).with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path}");
    }
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
