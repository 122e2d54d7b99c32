//! What every step of the task reads and writes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// The shared headers, relative to the workspace root.
pub const INCLUDE_FOLDER: &str = "kernels/include";

/// The contents of an artifact, and what its tool had to say about them.
pub struct Built {
    pub bytes: Vec<u8>,
    pub report: String,
}

/// Reads a text file without its byte order mark, and with Unix line endings.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Writes a file, creating its folder if needed.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}
