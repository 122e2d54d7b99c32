//! Reads the files that a user names.

use std::fs::File;
use std::io::{Read, stdin};
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// What stands for standard input in the place of a file.
pub const STDIN: &str = "-";

/// All of a file, of a pipe or of standard input, unless it is longer than `max_bytes`.
pub fn read(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let (name, mut bytes) = (name(path), Vec::new());
    let mut read =
        |source: &mut dyn Read| source.take(max_bytes as u64 + 1).read_to_end(&mut bytes);
    let outcome = if path == STDIN {
        read(&mut stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    outcome.with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= max_bytes, "{name} is over the limit of {max_bytes} bytes");
    Ok(bytes)
}

/// The same as text, without a byte-order mark.
pub fn read_text(path: &Path, max_bytes: usize) -> Result<String> {
    let text = String::from_utf8(read(path, max_bytes)?)
        .with_context(|| format!("{} is not UTF-8", name(path)))?;
    Ok(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text).into())
}

fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}
