//! The tensors of a checkpoint: mapped from files, or generated on reading.

mod converted;
mod gaussian;
mod noise;
mod random;
mod shards;
mod tensor;
mod views;

use self::tensor::Data;
pub(crate) use self::{
    gaussian::quantile,
    noise::{Noise, draws, split_mix},
    random::{random_tensors, random_tower},
    shards::{map_tensors, parse_tensors},
    tensor::{FLOAT_TYPES, Stored, Tensor, Tensors},
    views::{convolution_views, expert_views, tower_views},
};
