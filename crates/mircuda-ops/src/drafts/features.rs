use std::ptr;

use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Batch, Result, embedded, params};

cuda_export!(FeatureKernel = "shift_features"(params: params::FeatureParams));
cuda_export!(ConvolveKernel = "convolve_rows"(params: params::ConvolveParams));

const THREADS: u32 = 256;

/// A row for each page, which holds the feature of its latest token.
#[derive(Debug)]
pub struct Carried {
    /// `[pages, width]`.
    pub rows: DeviceBuffer<bf16>,
    /// The elements of a feature.
    pub width: usize,
}

/// Weights that mix each row with those before it in its sequence.
#[derive(Debug)]
pub struct Convolution<'a> {
    /// The rows that are mixed, from a row's own backwards.
    pub taps: usize,
    /// `[2, taps, features]`.
    pub base: &'a DeviceBuffer<f32>,
    /// `[rows, 2, taps, groups]`, each added to the weights of a group of features.
    pub changes: &'a DeviceBuffer<bf16>,
    /// Whether it takes the second half of both, and adds to its output.
    pub is_exit: bool,
}

/// Moves a drafter's rows along their sequences.
#[derive(Clone, Debug)]
pub struct Features {
    shift: TypedKernel<FeatureKernel>,
    carry: TypedKernel<FeatureKernel>,
    convolve: TypedKernel<ConvolveKernel>,
}

impl Features {
    /// Loads the kernels, which serve every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        let load = |symbol| embedded::load_dependent(compiler, &embedded::FEATURES, symbol);
        Ok(Self {
            shift: load("shift_features")?,
            carry: load("carry_features")?,
            convolve: embedded::load_dependent(compiler, &embedded::FEATURES, "convolve_rows")?,
        })
    }

    /// Enqueues a copy to each row of the feature before it. A sequence's first row takes what its last
    /// page carries. Where there is none, it is zeros.
    pub fn shift(
        &self,
        stream: &Stream,
        batch: &Batch,
        (features, carried): (Option<&DeviceBuffer<bf16>>, &Carried),
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let params = feature_params(stream, batch, features, carried)?;
        let target = Operand("output", output);
        target.has_shape(params.batch.rows, params.width)?;
        features
            .iter()
            .try_for_each(|it| target.is_apart_from(&Operand("features", it)).map(drop))?;
        self.launch(
            stream,
            &self.shift,
            params::FeatureParams { output: stream.pointer_mut(output)?, ..params },
        )
    }

    /// Enqueues a copy to each page of the feature of its last row that stands. Each sequence has `accepted`
    /// so many of its drafts.
    pub fn carry(
        &self,
        stream: &Stream,
        batch: &Batch,
        (features, accepted): (&DeviceBuffer<bf16>, &DeviceBuffer<u32>),
        carried: &mut Carried,
    ) -> Result<()> {
        let params = feature_params(stream, batch, Some(features), carried)?;
        Operand("accepted", accepted).has_shape(params.batch.count, 1)?;
        let (accepted, carried) =
            (stream.pointer(accepted)?, stream.pointer_mut(&mut carried.rows)?);
        self.launch(stream, &self.carry, params::FeatureParams { accepted, carried, ..params })
    }

    /// Enqueues the convolution of `input`.
    pub fn convolve(
        &self,
        stream: &Stream,
        batch: &Batch,
        (input, &Convolution { taps, base, changes, is_exit }): (&DeviceBuffer<bf16>, &Convolution),
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (batch, source) = (batch.params(stream, 0)?, Operand("input", input));
        let (features, all_taps) =
            (source.rows(batch.rows)?, check::count("twice the taps", taps.saturating_mul(2))?);
        let change_stride = Operand("changes", changes).rows(batch.rows)?;
        let groups = change_stride / all_taps;
        let is_whole = groups * all_taps == change_stride && features.is_multiple_of(groups);
        check::require(is_whole, "a row's changes", change_stride, "whole groups for each tap")?;
        Operand("base", base).has_shape(all_taps, features)?;
        Operand("output", output).has_shape(batch.rows, features)?.is_apart_from(&source)?;
        let first_tap = usize::from(is_exit) * taps;
        let params = params::ConvolveParams {
            batch,
            input: stream.pointer(input)?,
            base: stream.pointer(base)?.wrapping_add(first_tap * features as usize),
            changes: stream.pointer(changes)?.wrapping_add(first_tap * groups as usize),
            output: stream.pointer_mut(output)?,
            change_stride,
            taps: all_taps / 2,
            groups,
            features,
            adds: is_exit.into(),
        };
        // SAFETY: block r writes row r, and reads no row before its sequence's first.
        Ok(unsafe {
            self.convolve.launch(stream, embedded::blocks(batch.rows, THREADS, 0), (params,))
        }?)
    }

    fn launch(
        &self,
        stream: &Stream,
        kernel: &TypedKernel<FeatureKernel>,
        params: params::FeatureParams,
    ) -> Result<()> {
        // SAFETY: block r touches row r and the one before it in its sequence, in buffers that have the batch's
        // rows. The batch lists the pages of a sequence's whole length, and the kernel bounds their numbers.
        Ok(unsafe {
            kernel.launch(stream, embedded::blocks(params.batch.rows, THREADS, 0), (params,))
        }?)
    }
}

fn feature_params(
    stream: &Stream,
    batch: &Batch,
    features: Option<&DeviceBuffer<bf16>>,
    carried: &Carried,
) -> Result<params::FeatureParams> {
    let (page_size, batch) = (batch.page_size(), batch.lists(stream, None, 0)?);
    check::require(page_size.is_power_of_two(), "the page size", page_size, "a power of two")?;
    let width = check::count("the width of a feature", carried.width)?;
    features
        .iter()
        .try_for_each(|it| Operand("features", it).has_shape(batch.rows, width).map(drop))?;
    Ok(params::FeatureParams {
        batch,
        features: params::optional(stream, features)?,
        carried: stream.pointer(&carried.rows)?.cast_mut(),
        output: ptr::null_mut(),
        accepted: ptr::null(),
        width,
        page_count: Operand("carried", &carried.rows).rows(width)?,
        page_shift: page_size.ilog2(),
    })
}
