//! Which files of a model are needed. A repository may hold many more, and other copies of the
//! weights.

use std::path::{Path, PathBuf};

use libmir_models::{Checkpoint, gguf, text};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::error::{HubError, Result};
use super::shards::{self, Names};
use super::variant;
use crate::needs::Needs;

pub const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Shards that are downloaded or hashed at once.
const PARALLEL_SHARDS: usize = 4;

/// What is wanted of a model.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub revision: &'a str,
    /// That of a GGUF model, which meets all needs.
    pub tag: Option<&'a str>,
    pub needs: Needs,
    /// Judges a folder that has the config, before anything large is fetched.
    pub admit: &'a dyn Fn(&Path) -> libmir_cuda::Result<()>,
}

/// How surely a model has a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Odds {
    /// A cache that knows nothing of it is incomplete.
    Likely,
    /// Where the Hub cannot be asked, a cache that knows nothing of it is taken to be right.
    Possible,
}

/// Where files come from: the Hub, or the cache alone.
pub trait Supply: Sync {
    /// Puts a sound copy of the file in the snapshot, or says that the model has none.
    fn obtain(&self, file: &str, odds: Odds) -> Result<bool>;

    /// The model's files, as far as they can be listed.
    fn names(&self) -> Result<Names>;
}

/// Obtains all that is needed in the snapshot at `folder`, and gives the model's path.
pub fn gather(supply: &impl Supply, folder: &Path, order: Order) -> Result<PathBuf> {
    let Some(tag) = order.tag else {
        return gather_folder(supply, folder, order).map(|()| folder.into());
    };
    let first = variant::choose(&supply.names()?, tag)?;
    if let Some(part) = first_missing(supply, &gguf::parts(&first).collect())? {
        require(supply, &part)?;
    }
    Ok(folder.join(first))
}

/// Optional files come before those that they go with, so that a snapshot which was interrupted
/// lacks one that is required.
fn gather_folder(supply: &impl Supply, folder: &Path, order: Order) -> Result<()> {
    let Order { needs, admit, .. } = order;
    let optional = |file: &&str| supply.obtain(file, Odds::Possible).map(drop);
    Checkpoint::OPTIONAL_FILES.iter().try_for_each(optional)?;
    require(supply, CONFIG)?;
    if needs.weights && ![WEIGHTS, INDEX].iter().any(|file| folder.join(file).exists()) {
        admit(folder).map_err(HubError::Unsupported)?;
    }
    if needs.text {
        text::OPTIONAL_FILES.iter().try_for_each(optional)?;
        text::Pooling::files(folder).iter().try_for_each(|file| optional(&file.as_str()))?;
        supply.obtain(text::TOKENIZER_CONFIG_FILE, Odds::Likely)?;
        require(supply, text::TOKENIZER_FILE)?;
    }
    if needs.weights { gather_weights(supply, folder) } else { Ok(()) }
}

/// Takes what [`Checkpoint::open`] would of the whole repository. A converter may copy the index of
/// its source, so that counts only where the single file is missing or among its shards.
fn gather_weights(supply: &impl Supply, folder: &Path) -> Result<()> {
    let has_index = supply.obtain(INDEX, Odds::Possible)?;
    let listed = match has_index {
        true => shards::in_index(&folder.join(INDEX)),
        false => Ok([WEIGHTS.into()].into()),
    };
    if supply.obtain(WEIGHTS, Odds::Possible)? {
        let others = listed.ok().filter(|listed| listed.len() > 1 && listed.contains(WEIGHTS));
        return others.map_or(Ok(()), |shards| first_missing(supply, &shards).map(drop));
    }
    let Some(mut missing) = first_missing(supply, &listed?)? else { return Ok(()) };
    let numbered = match shards::numbered(&shards::in_folder(folder)) {
        None => shards::numbered(&supply.names()?),
        cached => cached,
    };
    if let Some(shards) = numbered {
        let Some(shard) = first_missing(supply, &shards)? else { return Ok(()) };
        missing = shard;
    }
    require(supply, &missing)
}

/// Obtains those of the shards that the model has.
fn first_missing(supply: &impl Supply, shards: &Names) -> Result<Option<String>> {
    let pool = ThreadPoolBuilder::new().num_threads(PARALLEL_SHARDS).build();
    let missing =
        |shard: &String| Ok((!supply.obtain(shard, Odds::Possible)?).then(|| shard.clone()));
    let missing: Vec<_> = (pool.map_err(|error| HubError::transfer("the shards", error))?)
        .install(|| shards.par_iter().map(missing).collect::<Result<_>>())?;
    Ok(missing.into_iter().flatten().next())
}

fn require(supply: &impl Supply, file: &str) -> Result<()> {
    supply.obtain(file, Odds::Likely)?.then_some(()).ok_or_else(|| HubError::NoFile(file.into()))
}
