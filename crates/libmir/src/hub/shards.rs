//! The names of a model's weight files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::error::{HubError, Result};
use super::names::stays_inside;

pub type Names = BTreeSet<String>;

pub fn in_index(index: &Path) -> Result<Names> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let text = fs::read_to_string(index).map_err(HubError::at(index))?;
    let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| HubError::Index(format!("is malformed: {error}")))?;
    let inside = |file: String| match file.trim_start_matches("./") {
        name if stays_inside(name) => Ok(name.to_owned()),
        _ => Err(HubError::Index(format!("names `{file}`, which is outside the model's folder"))),
    };
    weight_map.into_values().map(inside).collect()
}

pub fn in_folder(folder: &Path) -> Names {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Like [`in_folder`], with the paths in its subfolders.
pub fn under(folder: &Path) -> Names {
    let paths = |name: String| match folder.join(&name) {
        path if path.is_dir() && !path.is_symlink() => {
            under(&path).iter().map(|inner| format!("{name}/{inner}")).collect()
        }
        _ => vec![name],
    };
    in_folder(folder).into_iter().flat_map(paths).collect()
}

/// The only whole set of numbered shards among `files`.
pub fn numbered(files: &Names) -> Option<Names> {
    let mut sets = files.iter().filter_map(|first| {
        let count = first.strip_prefix("model-00001-of-")?.strip_suffix(".safetensors")?;
        let shard = |number| files.get(&format!("model-{number:05}-of-{count}.safetensors"));
        (1..=count.parse::<u32>().ok()?).map(|number| shard(number).cloned()).collect()
    });
    sets.next().filter(|_| sets.next().is_none())
}
