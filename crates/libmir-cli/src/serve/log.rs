//! Writes the server's log to standard error.

use std::io::stderr;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// If nobody reads the log, so many lines wait and later ones are dropped. No request ever waits.
const MAX_WAITING_LINES: usize = 16_384;

/// Dropping the guard writes the lines that wait.
pub fn start() -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).finish(stderr());
    let lines = tracing_subscriber::fmt().with_writer(writer).with_target(false).finish();
    lines.with(Targets::new().with_target("libmir_server", Level::INFO)).init();
    guard
}
