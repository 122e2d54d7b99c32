//! The tensors of a checkpoint: mapped from files, or generated on reading.

mod matrix;
mod noise;
mod shards;
mod tensor;
mod views;

use std::collections::HashMap;

pub use self::matrix::{Matrix, StoredType};
use self::tensor::Data;
pub(crate) use self::{
    noise::{Noise, random_tensors, random_tower, split_mix},
    shards::map_tensors,
    tensor::{FLOAT_TYPES, Tensor},
    views::{expert_views, position_views},
};

/// Tensors by name.
pub(crate) type Tensors = HashMap<String, Tensor>;
