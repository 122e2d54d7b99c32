//! llama.cpp's architectures, each as data on how it differs from the family that it was converted from.

mod adjustments;
mod names;
mod table;

pub(super) use self::{names::Name, table::Architecture};
