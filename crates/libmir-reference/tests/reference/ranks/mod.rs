//! A model that is split among ranks.

mod executor;
mod failures;
mod splits;

use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceRanks};
use libmir_runtime::SessionOptions;

fn ranks(checkpoint: &Checkpoint, count: usize, options: SessionOptions) -> ReferenceRanks {
    let model = ReferenceModel::load(checkpoint, |_, _| {}).unwrap();
    ReferenceRanks::new(&model, count, options).unwrap()
}
