//! The speed table as Markdown.

use anyhow::{Context, Result};
use indicatif::HumanCount;
use itertools::Itertools;

use super::cell::Cell;
use super::results::Results;
use super::table::Row;

const START: &str = "<!-- cargo xtask bench: start -->";
const END: &str = "<!-- cargo xtask bench: end -->";
const UNMEASURED: &str = "–";

/// Replaces what `page` has between its markers.
pub fn splice(page: &str, results: &Results) -> Result<String> {
    let (before, rest) = page.split_once(START).with_context(|| format!("it lacks {START}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("it lacks {END}"))?;
    let tables = [speeds(results), others(results), reads(results)].join("\n");
    Ok(format!("{before}{START}\n\n{tables}\n{END}{after}"))
}

fn speeds(results: &Results) -> String {
    let (table, devices) = (results.table, results.cells().map(|cell| &cell.device));
    let mut text = format!(
        "Tokens a second on {}, with the multiple of vLLM {}'s speed. A loss is in bold.\n\n",
        devices.unique().join(" and "),
        table.vllm_release,
    );
    text += &header(&["Model", "Engine"], &table.columns);
    let columns = || 0..table.columns.len();
    for row in table.main_rows() {
        text += &line(&[&row.title(), "mir"], columns().map(|column| speed(results, row, column)));
        if row.has_vllm() {
            let figures = columns().map(|column| or_dash(row.vllm(column).map(whole)));
            text += &line(&["", &format!("vLLM{}", row.release_mark())], figures);
        }
        if let Some(floor) = row.floor {
            let figures = columns().map(|at| if at == 0 { whole(floor) } else { String::new() });
            text += &line(&["", "floor"], figures);
        }
    }
    text + &table.other_releases().map(|note| format!("\n{note}\n")).unwrap_or_default()
}

fn speed(results: &Results, row: &Row, column: usize) -> String {
    let figure = or_dash(results.speed(row, &results.table.columns[column]).map(whole));
    match results.speedup(row, column) {
        Some(speedup @ ..1.0) => format!("**{figure} ({speedup:.2}×)**"),
        Some(speedup) => format!("{figure} ({speedup:.2}×)"),
        None => figure,
    }
}

/// The cells beyond the columns, a line each.
fn others(results: &Results) -> String {
    let mut text =
        String::from("Long contexts, a large batch, and the flags that change the kernels:\n\n");
    let titles = ["Tokens a second", "Of the speed without the flag", "A step reads"];
    text += &header(&["Model", "Flag", "Cell"], titles);
    for row in &results.table.rows {
        let flag = row.mode.map(|mode| format!("`{}`", mode.flag())).unwrap_or_default();
        for workload in &row.cells {
            let share = results.share_of_default(row, workload);
            let figures = [
                or_dash(results.speed(row, workload).map(whole)),
                share.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default(),
                results.cell(row, workload).and_then(read).unwrap_or_default(),
            ];
            text += &line(&[&row.title(), &flag, &workload.to_string()], figures.into_iter());
        }
    }
    text
}

fn reads(results: &Results) -> String {
    let rates = results.cells().map(|cell| (cell.read_bytes_per_second / 1e9).round() as u64);
    let mut text = format!(
        "What a decode step reads, and its rate as a share of a plain read in the same run ({} GB/s).\n\
         A routed model also has the distinct experts that a layer selects in a step.\n\n",
        or_dash(rates.minmax().into_option().map(span))
    );
    let columns = || results.table.columns.iter().filter(|it| it.is_decode());
    text += &header(&["Model"], columns());
    for row in results.table.main_rows() {
        let cells = columns().map(|column| or_dash(results.cell(row, column).and_then(read)));
        text += &line(&[&row.title()], cells);
    }
    text
}

fn read(cell: &Cell) -> Option<String> {
    let (gigabytes, percent) = (cell.bytes_per_step? / 1e9, cell.share_of_read? * 100.0);
    let experts = cell.experts_per_step.map(|experts| format!(", {experts:.1} experts"));
    Some(format!("{gigabytes:.2} GB, {percent:.0}%{}", experts.unwrap_or_default()))
}

fn header(labels: &[&str], titles: impl IntoIterator<Item: ToString>) -> String {
    let titles = Vec::from_iter(titles.into_iter().map(|title| title.to_string()));
    let rule = "|---".repeat(labels.len()) + &"|--:".repeat(titles.len());
    format!("{}{rule}|\n", line(labels, titles.into_iter()))
}

fn or_dash(figure: Option<String>) -> String {
    figure.unwrap_or_else(|| UNMEASURED.into())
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
