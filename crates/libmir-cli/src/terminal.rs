//! Results go to standard output, and all else to standard error.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The reader of the results has gone, as `head` does. That ends a command, but is no failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct StdoutClosed;

/// Writes part of a result at once, with no line break.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Writes a line of a report.
pub fn print_field(label: &str, value: impl Display) -> Result<()> {
    print(format_args!("{label:<16}{value}\n"))
}

/// Writes to standard error, with no line break. Unlike `eprint!`, it survives a closed pipe.
pub fn aside(text: impl Display) {
    let _ = write!(io::stderr(), "{text}");
}

/// Writes a line to standard error.
pub fn note(text: impl Display) {
    aside(format_args!("{text}\n"));
}

/// A bar on standard error, which shows only on a terminal and clears itself when dropped.
/// `detail` is an indicatif template for the text after it.
pub fn progress_bar(message: &'static str, detail: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {detail}"));
    ProgressBar::no_length()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> "))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}

/// Joins the lines of a message.
pub fn one_line(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}
