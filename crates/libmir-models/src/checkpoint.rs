use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use crate::{
    DecoderSpec, Error, Matrix, MatrixSpec, NormSpec, Result, StoredType, VectorSpec,
    config::Config,
    family::Architecture,
    weights::{Tensor, Tensors, map_tensors, random_tensors},
};

/// A decoder's description and its weights. Clones share both.
#[derive(Clone)]
pub struct Checkpoint {
    spec: Arc<DecoderSpec>,
    tensors: Arc<Tensors>,
}

impl Checkpoint {
    /// Opens a Hugging Face model folder, and checks the shape and type of every tensor that the
    /// decoder uses. Other tensors, such as those of a vision tower, are left alone.
    ///
    /// The weights are mapped, not copied: their files must not change while a clone is alive.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let architecture = Architecture::select(Config::read(folder.as_ref())?)?;
        // An unsupported setting is worth knowing before the weights are downloaded.
        architecture.decoder(|_| false)?;
        let tensors = map_tensors(folder.as_ref())?;
        let spec = architecture.decoder(|name| tensors.contains_key(name))?;
        let checkpoint = Self { spec: spec.into(), tensors: tensors.into() };
        checkpoint.used_tensors().try_for_each(|tensor| tensor.map(drop))?;
        Ok(checkpoint)
    }

    /// Reads a folder's `config.json` alone, and gives the model random BF16 weights.
    ///
    /// The weights are generated as they are read, take no memory and depend only on the
    /// configuration and `seed`. They are scaled so that activations stay near 1.
    pub fn random(folder: impl AsRef<Path>, seed: u64) -> Result<Self> {
        let spec = Architecture::select(Config::read(folder.as_ref())?)?.decoder(|_| false)?;
        Ok(Self { tensors: random_tensors(&spec, seed).into(), spec: spec.into() })
    }

    /// What the decoder computes.
    pub fn spec(&self) -> &DecoderSpec {
        &self.spec
    }

    /// A view of one of the decoder's matrices.
    pub fn matrix(&self, spec: &MatrixSpec) -> Result<Matrix<'_>> {
        self.shaped(&spec.name, &[spec.rows, spec.columns])
    }

    /// The values of one of the decoder's vectors.
    pub fn vector(&self, spec: &VectorSpec) -> Result<Vec<f32>> {
        let vector = self.shaped(&spec.name, &[spec.len])?;
        let mut values = vec![0.0; spec.len];
        vector.read_f32(0..1, 0..spec.len, &mut values)?;
        Ok(values)
    }

    /// The factors by which a norm multiplies: its stored weights plus its offset.
    pub fn norm_weights(&self, spec: &NormSpec) -> Result<Vec<f32>> {
        Ok(self.vector(&spec.weight)?.into_iter().map(|weight| weight + spec.offset).collect())
    }

    /// A view of any stored matrix or vector. A vector is one row.
    pub fn tensor(&self, name: &str) -> Result<Matrix<'_>> {
        let (name, tensor) = self.find(name)?;
        Matrix::new(name, tensor)
    }

    /// How many of the decoder's parameters are stored in each type.
    pub fn stored_types(&self) -> BTreeMap<StoredType, u64> {
        let mut counts = BTreeMap::new();
        for tensor in self.used_tensors().flatten() {
            let elements = tensor.rows() as u64 * tensor.columns() as u64;
            *counts.entry(tensor.stored_type()).or_default() += elements;
        }
        counts
    }

    /// The bytes that the decoder's parameters take in their stored types.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_types().iter().map(|(stored, count)| count * stored.bits() as u64 / 8).sum()
    }

    fn used_tensors(&self) -> impl Iterator<Item = Result<Matrix<'_>>> {
        let vectors = self.spec.vectors().map(|vector| self.shaped(&vector.name, &[vector.len]));
        self.spec.matrices().map(|matrix| self.matrix(matrix)).chain(vectors)
    }

    fn shaped(&self, name: &str, expected: &[usize]) -> Result<Matrix<'_>> {
        let (name, tensor) = self.find(name)?;
        match Matrix::new(name, tensor) {
            // Packed weights have another shape too, but their type is the cause.
            Err(error @ Error::TensorType { .. }) => Err(error),
            matrix if tensor.shape == expected => matrix,
            _ => Err(Error::TensorShape {
                name: name.clone(),
                expected: expected.to_vec(),
                actual: tensor.shape.clone(),
            }),
        }
    }

    fn find(&self, name: &str) -> Result<(&String, &Tensor)> {
        self.tensors.get_key_value(name).ok_or_else(|| Error::MissingTensor { name: name.into() })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Checkpoint")
            .field("family", &self.spec.family)
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
