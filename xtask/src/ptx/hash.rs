//! Hashes that tell whether a generated file is stale.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::files::{INCLUDE_FOLDER, read_text};

pub fn of_bytes(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Hashes a tool's settings, a source, and every project header that the source reaches.
///
/// Includes are followed whatever `#if` surrounds them, which can only err towards a rebuild.
pub fn of_inputs(root: &Path, source: &Path, settings: &str) -> Result<String> {
    let mut hasher = Sha256::new_with_prefix(Sha256::digest(settings));
    let mut pending = vec![root.join(source)];
    let mut seen = HashSet::new();
    while let Some(path) = pending.pop() {
        let text = read_text(&path)?;
        if seen.insert(path.canonicalize()?) {
            hasher.update(Sha256::digest(&text));
            let names = text.lines().filter_map(quoted_include);
            pending.extend(names.filter_map(|name| resolve(root, &path, name)));
        }
    }
    Ok(format!("{:x}", hasher.finalize()))
}

/// The name in a line of the form `#include "name"`.
fn quoted_include(line: &str) -> Option<&str> {
    let directive = line.trim_start().strip_prefix('#')?.trim_start();
    let quoted = directive.strip_prefix("include")?.trim_start().strip_prefix('"')?;
    Some(quoted.split_once('"')?.0)
}

/// Searches as the compiler does. A header found in neither place is the toolkit's.
fn resolve(root: &Path, includer: &Path, name: &str) -> Option<PathBuf> {
    let candidates = [includer.parent()?.join(name), root.join(INCLUDE_FOLDER).join(name)];
    candidates.into_iter().find(|path| path.is_file())
}
