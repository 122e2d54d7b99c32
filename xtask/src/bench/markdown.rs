//! The speed table as Markdown.

use anyhow::{Context, Result};
use indicatif::HumanCount;
use itertools::Itertools;

use super::results::{Cell, Results};

const START: &str = "<!-- cargo xtask bench: start -->";
const END: &str = "<!-- cargo xtask bench: end -->";
const UNMEASURED: &str = "–";

/// Replaces what `page` has between its markers.
pub fn splice(page: &str, results: &Results) -> Result<String> {
    let (before, rest) = page.split_once(START).with_context(|| format!("it lacks {START}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("it lacks {END}"))?;
    let (speeds, reads) = (speeds(results), reads(results));
    Ok(format!("{before}{START}\n\n{speeds}\n{reads}\n{END}{after}"))
}

fn speeds(results: &Results) -> String {
    let (table, devices) = (results.table, results.cells().map(|cell| &cell.device));
    let mut text = format!(
        "Tokens a second on {}, with the multiple of vLLM's speed. A bold figure meets its target.\n\n",
        devices.unique().join(" and ")
    );
    text += &header(&["Model", "Engine"], table.columns.iter().map(|column| &*column.title));
    for (index, row) in table.rows.iter().enumerate() {
        let ours = (0..table.columns.len()).map(|column| speed(results, index, column));
        text += &line(&[&format!("{}, {}", row.model, row.weights), "mir"], ours);
        for (label, figures) in [("vLLM", &row.vllm), ("target", &row.targets)] {
            if !figures.is_empty() {
                text += &line(&["", label], figures.iter().copied().map(whole));
            }
        }
    }
    text
}

fn speed(results: &Results, row: usize, column: usize) -> String {
    let Some(&Cell { tokens_per_second, .. }) = results.cell(row, column) else {
        return UNMEASURED.into();
    };
    let target = results.table.rows[row].targets.get(column);
    let mark = if target.is_some_and(|&target| tokens_per_second >= target) { "**" } else { "" };
    let speedup = results.speedup(row, column).map(|speedup| format!(" ({speedup:.2}×)"));
    format!("{mark}{}{mark}{}", whole(tokens_per_second), speedup.unwrap_or_default())
}

fn reads(results: &Results) -> String {
    let rates = results.cells().map(|cell| (cell.read_bytes_per_second / 1e9).round() as u64);
    let mut text = format!(
        "What a decode step reads, and its rate as a share of a plain read in the same run ({} GB/s).\n\
         A routed model also has the distinct experts that a layer selects in a step.\n\n",
        rates.minmax().into_option().map_or(UNMEASURED.into(), span)
    );
    let columns = results.table.columns.iter().enumerate();
    let columns = Vec::from_iter(columns.filter(|(_, column)| column.workload.is_decode()));
    text += &header(&["Model"], columns.iter().map(|(_, column)| &*column.title));
    for (index, row) in results.table.rows.iter().enumerate() {
        let cells = columns.iter().map(|&(column, _)| results.cell(index, column).and_then(read));
        let cells = cells.map(|cell| cell.unwrap_or(UNMEASURED.into()));
        text += &line(&[&format!("{}, {}", row.model, row.weights)], cells);
    }
    text
}

fn read(cell: &Cell) -> Option<String> {
    let (gigabytes, percent) = (cell.bytes_per_step? / 1e9, cell.share_of_read? * 100.0);
    let experts = cell.experts_per_step.map(|experts| format!(", {experts:.1} experts"));
    Some(format!("{gigabytes:.2} GB, {percent:.0}%{}", experts.unwrap_or_default()))
}

fn header<'a>(labels: &[&str], titles: impl ExactSizeIterator<Item = &'a str>) -> String {
    let rule = "|---".repeat(labels.len()) + &"|--:".repeat(titles.len());
    format!("{}{rule}|\n", line(labels, titles.map(String::from)))
}

fn line(labels: &[&str], mut cells: impl Iterator<Item = String>) -> String {
    format!("| {} | {} |\n", labels.join(" | "), cells.join(" | "))
}

fn span((least, most): (u64, u64)) -> String {
    [least, most].into_iter().dedup().map(HumanCount).join(" to ")
}

fn whole(figure: f64) -> String {
    HumanCount(figure.round() as u64).to_string()
}
