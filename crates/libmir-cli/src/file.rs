//! Reads the files that a user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// All of a file, or of a pipe, unless it is longer than `max_bytes`.
pub fn read(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= max_bytes, "{name} is over the limit of {max_bytes} bytes");
    Ok(bytes)
}
