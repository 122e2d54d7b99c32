//! Which files of a model are needed. A repository may hold many more, and other copies of the
//! weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use libmir_models::{Checkpoint, text};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use serde::Deserialize;

use super::error::{HubError, Result};
use super::names::stays_inside;
use crate::needs::Needs;

pub const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Shards that are downloaded or hashed at once.
const PARALLEL_SHARDS: usize = 4;

/// How surely a model has a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Odds {
    /// A cache that knows nothing of it is incomplete.
    Likely,
    /// Where the Hub cannot be asked, a cache that knows nothing of it is taken to be right.
    Possible,
}

/// Calls `obtain` for each file, which puts it in `folder` or says that the model has none.
///
/// Optional files come before those that they go with, so that a snapshot which was interrupted
/// lacks one that is required.
pub fn gather(
    folder: &Path,
    needs: Needs,
    obtain: impl Fn(&str, Odds) -> Result<bool> + Sync,
) -> Result<()> {
    let optional = |file: &&str| obtain(file, Odds::Possible).map(drop);
    let require = |file: &str| {
        obtain(file, Odds::Likely)?.then_some(()).ok_or_else(|| HubError::NoFile(file.into()))
    };
    Checkpoint::OPTIONAL_FILES.iter().try_for_each(optional)?;
    require(CONFIG)?;
    if needs == Needs::CONFIG {
        return Ok(());
    }
    // An unsupported model is refused before anything large is fetched.
    Checkpoint::random(folder, 0)?;
    if needs.text {
        text::OPTIONAL_FILES.iter().try_for_each(optional)?;
        obtain(text::TOKENIZER_CONFIG_FILE, Odds::Likely)?;
        require(text::TOKENIZER_FILE)?;
    }
    // As in transformers, the single file wins. An index beside it is often a leftover.
    if !needs.weights || obtain(WEIGHTS, Odds::Possible)? {
        return Ok(());
    }
    if !obtain(INDEX, Odds::Possible)? {
        return require(WEIGHTS);
    }
    let shards = shards(&folder.join(INDEX))?;
    match ThreadPoolBuilder::new().num_threads(PARALLEL_SHARDS).build() {
        Ok(pool) => pool.install(|| shards.par_iter().try_for_each(|shard| require(shard))),
        Err(error) => Err(HubError::transfer("the shards", error)),
    }
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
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
