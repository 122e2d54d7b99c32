//! Joins the parts of a split model. The first has the metadata.

use std::path::Path;

use super::container::Container;
use super::paths::part_paths;
use crate::Result;
use crate::file::malformed;

const MAX_NUMBER: usize = 1 << 31;

/// The model whose first part, or only one, is at `path`.
pub(super) fn join(path: &Path) -> Result<Container> {
    let count = part_paths(path).count();
    let mut whole = open_part(path, 0, count)?;
    for (index, path) in part_paths(path).enumerate().skip(1) {
        let part = open_part(&path, index, count)?;
        whole.bytes += part.bytes;
        for (name, entry) in part.tensors {
            if whole.tensors.contains_key(&name) {
                return Err(malformed(&path, format!("an earlier part has tensor `{name}` too")));
            }
            whole.tensors.insert(name, entry);
        }
    }
    match (whole.metadata.values.whole("split.tensors.count", 0, MAX_NUMBER)?, whole.tensors.len())
    {
        (Some(stated), found) if count > 1 && stated != found => Err(malformed(
            path,
            format!("it announces {stated} tensors, but its parts have {found}"),
        )),
        _ => Ok(whole),
    }
}

fn open_part(path: &Path, index: usize, count: usize) -> Result<Container> {
    let part = Container::open(path)?;
    let number = |key| part.metadata.values.whole(key, 0, MAX_NUMBER).map(|it| it.unwrap_or(0));
    let (stated, of) = (number("split.no")? + 1, number("split.count")?.max(1));
    if (stated, of) != (index + 1, count) {
        let end = format!("-{stated:05}-of-{of:05}.gguf");
        return Err(malformed(
            path,
            format!("it is part {stated} of {of}, so its name must end in {end}"),
        ));
    }
    Ok(part)
}
