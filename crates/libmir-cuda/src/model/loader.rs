//! Loads the parts of a decoder, and keeps count of them.

use std::sync::Arc;

use bytemuck::Pod;
use libmir_models::{
    Checkpoint, DecoderSpec, Matrix, MatrixSpec, NormSpec, ProjectionSpec, RopeSpec, VectorSpec,
    VisionSpec,
};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{
    Epilogue, ExpertBank, GatedActivation, Linear, NormWeight, RopeTable, Weight, WeightLayout,
};

use super::projection::{Product, Projection};
use crate::weight::{self, Source, WeightCopier};
use crate::{CudaBackend, Error, Result};

pub(super) struct Loader<'a> {
    backend: &'a CudaBackend,
    checkpoint: &'a Checkpoint,
    copier: WeightCopier,
    progress: Progress<'a>,
    device_bytes: usize,
}

struct Progress<'a> {
    report: &'a mut dyn FnMut(u64, u64),
    done: u64,
    total: u64,
}

impl Progress<'_> {
    fn advance(&mut self, parameters: usize) {
        // A matrix that serves two projections is counted once, and copied twice.
        self.done = self.total.min(self.done + parameters as u64);
        (self.report)(self.done, self.total);
    }
}

/// One of the projections that a weight stacks.
struct Part<'a> {
    matrix: Matrix<'a>,
    bias: Option<&'a VectorSpec>,
}

impl Part<'_> {
    fn fuses_with(&self, other: &Self) -> bool {
        self.matrix.encoding() == other.matrix.encoding()
            && self.matrix.column_order() == other.matrix.column_order()
    }
}

impl<'a> Loader<'a> {
    /// Loads the `decoder`, if one is given, and any tower of the checkpoint. Refuses them if they
    /// cannot fit.
    pub fn new(
        backend: &'a CudaBackend,
        checkpoint: &'a Checkpoint,
        decoder: Option<&DecoderSpec>,
        report: &'a mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (vectors, tower) =
            (decoder.into_iter().flat_map(DecoderSpec::vectors), checkpoint.vision());
        let mut bytes = vectors.map(|vector| vector.len * size_of::<bf16>()).sum::<usize>();
        let matrices = decoder.into_iter().flat_map(DecoderSpec::matrices);
        for matrix in matrices.chain(tower.into_iter().flat_map(VisionSpec::matrices)) {
            bytes += weight::layout(&checkpoint.matrix(matrix)?)?.bytes();
        }
        backend.check_room(bytes)?;
        let total = decoder.map_or(0, DecoderSpec::parameter_count)
            + tower.map_or(0, VisionSpec::parameter_count);
        let progress = Progress { report, done: 0, total };
        Ok(Self {
            backend,
            checkpoint,
            copier: WeightCopier::new(backend),
            progress,
            device_bytes: 0,
        })
    }

    /// The memory of all that has been loaded.
    pub fn device_bytes(&self) -> usize {
        self.device_bytes
    }

    pub fn matrix(&mut self, spec: &MatrixSpec) -> Result<Arc<Weight>> {
        self.weight(
            &[Part { matrix: self.checkpoint.matrix(spec)?, bias: None }],
            WeightLayout::new(spec.rows, spec.columns)?,
        )
    }

    /// A projection by one weight that is already loaded.
    pub fn single(&self, weight: Arc<Weight>, epilogue: Epilogue) -> Result<Projection> {
        let (input_features, output_features) =
            (weight.layout().input_features(), weight.layout().output_features());
        Ok(Projection {
            products: vec![self.product(weight, epilogue)?],
            input_features,
            output_features,
        })
    }

    /// Puts the outputs of `specs` side by side.
    pub fn stacked<const N: usize>(
        &mut self,
        specs: [&'a ProjectionSpec; N],
        epilogue: Epilogue,
    ) -> Result<Projection> {
        let (parts, input_features) = (self.parts(&specs)?, specs[0].weight.columns);
        let rows = |parts: &[Part]| parts.iter().map(|part| part.matrix.rows()).sum::<usize>();
        let (mut products, mut first_column, output_features) = (Vec::new(), 0, rows(&parts));
        for run in parts.chunk_by(Part::fuses_with) {
            let weight = self.weight(run, WeightLayout::new(rows(run), input_features)?)?;
            products.push(
                self.product(weight, epilogue.with_output_columns(first_column, output_features))?,
            );
            first_column += rows(run);
        }
        Ok(Projection { products, input_features, output_features })
    }

    pub fn gated(
        &mut self,
        gate: &'a ProjectionSpec,
        up: &'a ProjectionSpec,
        activation: GatedActivation,
    ) -> Result<Projection> {
        let (parts, epilogue) =
            (self.parts(&[gate, up])?, Epilogue::new().with_activation(activation));
        let MatrixSpec { rows, columns, .. } = gate.weight;
        if parts[0].fuses_with(&parts[1]) {
            let weight = self.weight(&parts, WeightLayout::gated(rows, columns)?)?;
            return self.single(weight, epilogue);
        }
        // The up values wait in the output for the gate's product.
        let mut projection = self.stacked([up], Epilogue::new())?;
        projection.products.extend(self.stacked([gate], epilogue)?.products);
        Ok(projection)
    }

    /// One projection of each expert, or its gate and up projections.
    pub fn bank<const N: usize>(
        &mut self,
        experts: impl Iterator<Item = [&'a ProjectionSpec; N]>,
    ) -> Result<ExpertBank> {
        let experts = experts.map(|specs| self.parts(&specs)).collect::<Result<Vec<_>>>()?;
        let first = &experts[0][0].matrix;
        let differs = |parts: &&Vec<Part>| {
            parts[0].matrix.encoding() != first.encoding() || !parts[0].fuses_with(&parts[N - 1])
        };
        if let Some(parts) = experts.iter().find(differs) {
            let (name, other) = (parts[N - 1].matrix.name(), first.name());
            return Err(Error::Unsupported(format!(
                "experts of one layer that are quantized differently: `{name}` and `{other}`"
            )));
        }
        let encoding = weight::encoding(first)?;
        let shape = if N == 2 { WeightLayout::gated } else { WeightLayout::new };
        let layout = shape(first.rows(), first.columns())?
            .with_encoding(encoding)?
            .with_matrices(experts.len())?;
        Ok(ExpertBank::new(self.backend.compiler(), self.fill(layout, &experts)?)?)
    }

    /// The value of a vector of one element.
    pub fn scalar(&mut self, spec: &VectorSpec) -> Result<f32> {
        self.progress.advance(spec.len);
        Ok(self.checkpoint.vector(spec)?.into_iter().product())
    }

    pub fn norm(&mut self, spec: &NormSpec) -> Result<NormWeight> {
        let values = self.vector(&spec.weight, bf16::from_f32)?;
        Ok(NormWeight::new(values, spec.epsilon)?.with_offset(spec.offset))
    }

    pub fn optional_norm(&mut self, spec: Option<&NormSpec>) -> Result<Option<NormWeight>> {
        spec.map(|spec| self.norm(spec)).transpose()
    }

    pub fn rope(&self, spec: &RopeSpec) -> Result<RopeTable> {
        Ok(RopeTable::new(
            self.backend.pool(),
            self.backend.stream(),
            &spec.frequencies(),
            spec.amplitude(),
        )?)
    }

    pub fn vector<T: Pod>(
        &mut self,
        spec: &VectorSpec,
        convert: fn(f32) -> T,
    ) -> Result<DeviceBuffer<T>> {
        let values: Vec<T> = self.checkpoint.vector(spec)?.into_iter().map(convert).collect();
        self.progress.advance(spec.len);
        self.upload(&values)
    }

    /// The first `rows` of a table, as plain values.
    pub fn first_rows(&mut self, spec: &MatrixSpec, rows: usize) -> Result<DeviceBuffer<bf16>> {
        let mut values = vec![bf16::ZERO; rows * spec.columns];
        self.checkpoint.matrix(spec)?.read_bf16(0..rows, 0..spec.columns, &mut values)?;
        self.progress.advance(spec.rows * spec.columns);
        self.upload(&values)
    }

    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<DeviceBuffer<T>> {
        self.device_bytes += size_of_val(values);
        self.copier.vector(values)
    }

    fn parts(&self, specs: &[&'a ProjectionSpec]) -> Result<Vec<Part<'a>>> {
        let part = |spec: &&'a ProjectionSpec| {
            Ok(Part { matrix: self.checkpoint.matrix(&spec.weight)?, bias: spec.bias.as_ref() })
        };
        specs.iter().map(part).collect()
    }

    /// Fuses parts that have one encoding into a weight of that `shape`.
    fn weight(&mut self, parts: &[Part], shape: WeightLayout) -> Result<Arc<Weight>> {
        let layout = shape.with_encoding(weight::encoding(&parts[0].matrix)?)?;
        Ok(Arc::new(self.fill(layout, &[parts])?))
    }

    /// Enqueues the copy of a weight, each of whose `matrices` stacks some parts.
    fn fill<'p>(
        &mut self,
        layout: WeightLayout,
        matrices: &[impl AsRef<[Part<'p>]>],
    ) -> Result<Weight> {
        self.device_bytes += layout.bytes();
        let (mut builder, mut sources) = (self.backend.weight_builder(layout)?, Vec::new());
        for (index, parts) in matrices.iter().enumerate() {
            builder.select_matrix(index)?;
            let mut first_row = 0;
            for &Part { matrix, bias } in parts.as_ref() {
                if let Some(bias) = bias {
                    builder.write_bias(first_row, &self.vector(bias, bf16::from_f32)?)?;
                }
                sources.push(Source { matrix, index, first_row });
                first_row += matrix.rows();
            }
        }
        self.copier
            .write(&sources, &mut builder, |parameters| self.progress.advance(parameters))?;
        Ok(builder.finish_without_waiting()?)
    }

    fn product(&self, weight: Arc<Weight>, epilogue: Epilogue) -> Result<Product> {
        Ok(Product {
            linear: Linear::compile(self.backend.compiler(), weight.layout(), epilogue)?,
            weight,
        })
    }
}
