//! Finds and maps a folder's safetensors files.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Component, Path},
    sync::Arc,
};

use safetensors::{SafeTensorError, SafeTensors, tensor::Metadata};
use serde::Deserialize;

use super::{Data, Tensor, Tensors};
use crate::{Error, Result, file};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// A safetensors file starts with the length of its header, as a `u64`.
const LENGTH_BYTES: usize = 8;

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: HashMap<String, String>,
}

/// Maps the files that the index names, or else the single file. Any others are ignored.
pub(crate) fn map_tensors(folder: &Path) -> Result<Tensors> {
    let (index, single) = (folder.join(INDEX_FILE), folder.join(SINGLE_FILE));
    if index.exists() {
        map_shards(folder, &index)
    } else if single.exists() {
        map_file(&single)
    } else {
        Err(Error::NoWeights { folder: folder.to_owned() })
    }
}

fn map_shards(folder: &Path, index: &Path) -> Result<Tensors> {
    let Index { weight_map } = file::read_json(index)?;
    let mut tensors = Tensors::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        // Only the name is checked: in the Hugging Face cache, every file links out of its folder.
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(shard).components().all(stays_inside) {
            return Err(Error::OutsideFolder { index: index.to_owned(), file: shard.clone() });
        }
        for (name, tensor) in map_file(&folder.join(shard))? {
            if weight_map.get(&name) == Some(shard) || !tensors.contains_key(&name) {
                tensors.insert(name, tensor);
            }
        }
    }
    Ok(tensors)
}

fn map_file(path: &Path) -> Result<Tensors> {
    let file = Arc::new(file::map(path)?);
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(&file).map_err(|error| explain(path, &file, &error))?;
    let start = LENGTH_BYTES + header_bytes;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
        let data = Data::Mapped { file: Arc::clone(&file), bytes };
        (name, Tensor { shape: info.shape.clone(), dtype: info.dtype, data })
    });
    Ok(tensors.collect())
}

/// Tells a download that stopped early from other damage.
fn explain(path: &Path, bytes: &[u8], error: &SafeTensorError) -> Error {
    let actual = bytes.len() as u64;
    match announced_length(bytes) {
        Some(expected) if expected > actual => {
            Error::Truncated { path: path.to_owned(), expected, actual }
        }
        _ => file::malformed(path, format!("not a valid safetensors file: {error}")),
    }
}

/// The least length of the whole file, going by the part of it that is there.
fn announced_length(bytes: &[u8]) -> Option<u64> {
    let Some((length, rest)) = bytes.split_first_chunk::<LENGTH_BYTES>() else {
        return Some(LENGTH_BYTES as u64);
    };
    // The format keeps headers far below 4 GB, so a larger number is not a length at all.
    let header_bytes = u32::try_from(u64::from_le_bytes(*length)).ok()?;
    let data_bytes = match rest.get(..header_bytes as usize) {
        Some(header) => serde_json::from_slice::<Metadata>(header).ok()?.data_len(),
        None => 0,
    };
    (LENGTH_BYTES as u64 + u64::from(header_bytes)).checked_add(data_bytes as u64)
}
