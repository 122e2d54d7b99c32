//! The tensors of a checkpoint: mapped from files, or generated on reading.

mod matrix;
mod noise;
mod shards;

use std::{collections::HashMap, ops::Range, sync::Arc};

use memmap2::Mmap;
use safetensors::Dtype;

pub use self::matrix::{Matrix, StoredType};
pub(crate) use self::{noise::random_tensors, shards::map_tensors};

/// Tensors by name.
pub(crate) type Tensors = HashMap<String, Tensor>;

pub(crate) struct Tensor {
    pub(crate) shape: Vec<usize>,
    dtype: Dtype,
    data: Data,
}

enum Data {
    Mapped { file: Arc<Mmap>, bytes: Range<usize> },
    Random(noise::Noise),
}
