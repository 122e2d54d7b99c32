//! Tells GGUF files from others, and which of them are one model.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::config::MAIN_FILE;
use crate::{Error, Result};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
const EXTENSION: &str = ".gguf";
/// How the name of a part ends, with a zero for any digit.
const NUMBERS: &str = "-00000-of-00000.gguf";
/// These words in a name mark a tower, a drafter's head, or the statistics that guided a quantization.
const COMPANIONS: [&str; 3] = ["mmproj", "/mtp-", "/imatrix"];

/// Whether `path` is a file that is named like a GGUF file, or starts like one.
pub fn is_file(path: &Path) -> bool {
    let has_magic = || {
        let mut start = [0; MAGIC.len()];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC
    };
    path.is_file() && (path.to_string_lossy().ends_with(EXTENSION) || has_magic())
}

/// The models among these names of files, each by the name of its first part.
pub fn models<'a>(names: impl IntoIterator<Item = &'a str>) -> BTreeSet<String> {
    let is_model = |name: &&str| {
        let marked = format!("/{}", name.to_ascii_lowercase());
        name.ends_with(EXTENSION) && !COMPANIONS.iter().any(|word| marked.contains(word))
    };
    names.into_iter().filter(is_model).filter_map(|name| parts(name).next()).collect()
}

/// The names of all parts of the model that a file belongs to, in order. They end as in
/// `-00001-of-00003.gguf`, and a file without such an end is a whole model.
pub fn parts(name: &str) -> impl Iterator<Item = String> {
    let numbered = stem_and_count(name);
    (1..=numbered.map_or(1, |(_, count)| count)).map(move |number| match numbered {
        Some((stem, count)) => format!("{stem}-{number:05}-of-{count:05}{EXTENSION}"),
        None => name.into(),
    })
}

/// The first part of the GGUF model that `path` stands for, if it stands for one.
pub(crate) fn find(path: &Path) -> Result<Option<PathBuf>> {
    if is_file(path) {
        return Ok(part_paths(path).next());
    }
    if path.join(MAIN_FILE).exists() {
        return Ok(None);
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    let files = Vec::from_iter(models(names.iter().map(String::as_str)));
    if files.len() > 1 {
        return Err(Error::SeveralModels { folder: path.into(), files });
    }
    Ok(files.first().map(|file| path.join(file)))
}

/// Like [`parts`], for a path.
pub(super) fn part_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().and_then(|name| name.to_str());
    let numbered = name.filter(|name| stem_and_count(name).is_some());
    let named = numbered.into_iter().flat_map(parts).map(|part| path.with_file_name(part));
    named.chain(numbered.is_none().then(|| path.into()))
}

fn stem_and_count(name: &str) -> Option<(&str, u32)> {
    let (stem, end) = name.split_at_checked(name.len().checked_sub(NUMBERS.len())?)?;
    let is_numbered = end.replace(|it: char| it.is_ascii_digit(), "0") == NUMBERS;
    let count = end.strip_suffix(EXTENSION)?.rsplit('-').next()?.parse().ok()?;
    (is_numbered && count > 0).then_some((stem, count))
}
