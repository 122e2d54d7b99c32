//! The dense matrix product.

mod library;
mod spec;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use mircuda_sys::cublaslt;

use self::library::LibraryProduct;
pub use self::spec::DenseMatmulSpec;
use crate::error::check_length;
use crate::order::refuse_in_capture;
use crate::{
    Compiler, Context, DeviceBuffer, Error, KernelImage, KernelPath, LaunchConfig, Result, Stream,
    TypedKernel, bf16, cuda_export,
};

static IMAGE: KernelImage = KernelImage::new(
    "matmul",
    Some(include_bytes!("../../images/matmul.portable.fatbin")),
    Some(include_bytes!("../../images/matmul.tuned.fatbin")),
);
const THREADS: u32 = 128;
const SHARED_MEMORY_BYTES: u32 = 96 << 10;

// The matrices are plain addresses, so that one signature serves both output types.
cuda_export!(Product = "matmul_bf16"(
    input: u64, weight: u64, output: u64, m: u32, n: u32, k: u32, alpha: f32, beta: f32,
));

/// An element type that a [`DenseMatmulPlan`] can write: `bf16` or `f32`.
pub trait MatmulOutput: Pod + sealed::Output {}

mod sealed {
    pub trait Output {
        const SYMBOL: &str;
        const LIBRARY_TYPE: mircuda_sys::cublaslt::Output;
    }
}

impl MatmulOutput for bf16 {}
impl sealed::Output for bf16 {
    const SYMBOL: &str = "matmul_bf16";
    const LIBRARY_TYPE: cublaslt::Output = cublaslt::Output::Bf16;
}

impl MatmulOutput for f32 {}
impl sealed::Output for f32 {
    const SYMBOL: &str = "matmul_f32";
    const LIBRARY_TYPE: cublaslt::Output = cublaslt::Output::F32;
}

/// A matrix product of one shape, planned once, with sums in `f32`.
///
/// On the tuned path it runs on cuBLASLt where that is installed. Otherwise, and for views that are
/// not aligned to 16 bytes, it runs on a tensor-core kernel of this crate's own.
pub struct DenseMatmulPlan<In, Out> {
    spec: DenseMatmulSpec,
    context: Context,
    kernel: TypedKernel<Product>,
    library: Option<LibraryProduct>,
    elements: PhantomData<fn(In) -> Out>,
}

impl<Out: MatmulOutput> DenseMatmulPlan<bf16, Out> {
    /// Chooses the algorithm, and allocates its workspace (32 MiB at most) on `stream`.
    pub fn new(context: &Context, stream: &Stream, spec: DenseMatmulSpec) -> Result<Self> {
        refuse_in_capture("planning a matrix product")?;
        context.check_owns("stream", stream.context())?;
        let kernel = Compiler::new(context)?.load(&IMAGE)?.kernel_named(Out::SYMBOL)?;
        let library = match context.kernel_path() {
            KernelPath::Tuned => LibraryProduct::plan(stream, spec, Out::LIBRARY_TYPE)?,
            KernelPath::Portable => None,
        };
        tracing::debug!(?spec, cublaslt = library.is_some(), "planned a matrix product");
        Ok(Self { spec, context: context.clone(), kernel, library, elements: PhantomData })
    }

    /// The shape that it was planned for.
    pub fn spec(&self) -> DenseMatmulSpec {
        self.spec
    }

    /// Whether aligned operands go to cuBLASLt.
    pub fn uses_cublaslt(&self) -> bool {
        self.library.is_some()
    }

    /// Enqueues `output = alpha * input * weight^T + beta * output` on row-major matrices. With a
    /// `beta` of zero the old output is not read.
    pub fn execute(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        weight: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<Out>,
        alpha: f32,
        beta: f32,
    ) -> Result<()> {
        stream.context().check_owns("plan", &self.context)?;
        self.check_operands(input, weight, output)?;
        let addresses = [stream.address(input)?, stream.address(weight)?, stream.address(output)?];
        let aligned = addresses.iter().all(|it| it.is_multiple_of(cublaslt::ALIGNMENT as u64));
        if let Some(library) = self.library.as_ref().filter(|_| aligned) {
            // SAFETY: sizes and alignment are checked, and the uses are recorded.
            return unsafe { library.execute(stream, addresses, alpha, beta) };
        }
        let ([input, weight, output], [m, n, k]) = (addresses, self.spec.dimensions());
        let config = LaunchConfig {
            grid: (self.spec.tiles() as u32, 1, 1),
            block: (THREADS, 1, 1),
            shared_memory_bytes: SHARED_MEMORY_BYTES,
        };
        // SAFETY: sizes are checked, the uses are recorded, and the kernel takes any alignment.
        unsafe { self.kernel.launch(stream, config, (input, weight, output, m, n, k, alpha, beta)) }
    }

    fn check_operands(
        &self,
        input: &DeviceBuffer<bf16>,
        weight: &DeviceBuffer<bf16>,
        output: &DeviceBuffer<Out>,
    ) -> Result<()> {
        let (m, n, k) = (self.spec.m(), self.spec.n(), self.spec.k());
        check_length("the input", m * k, input.len())?;
        check_length("the weight", n * k, weight.len())?;
        check_length("the output", m * n, output.len())?;
        if output.overlaps(input) || output.overlaps(weight) {
            return Err(Error::invalid("matrix product", "the output overlaps another operand"));
        }
        Ok(())
    }
}

impl<In, Out> fmt::Debug for DenseMatmulPlan<In, Out> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("DenseMatmulPlan")
            .field("spec", &self.spec)
            .field("uses_cublaslt", &self.library.is_some())
            .finish_non_exhaustive()
    }
}
