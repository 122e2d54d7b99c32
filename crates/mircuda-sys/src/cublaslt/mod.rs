//! cuBLASLt, the optional library of matrix products. The first call of this module loads it.

mod api;
mod descriptors;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use cudarc::cublaslt::sys::{
    cublasLtContext, cublasLtMatmulAlgo_t, cublasLtMatmulHeuristicResult_t,
};

use self::api::{Api, NOT_SUPPORTED, Owned};
pub use self::descriptors::{ALIGNMENT, Output};
use self::descriptors::{Descriptors, preference};
use crate::library::{Caller, call};
use crate::{Context, DeviceAddress, Error, Result, Stream, Version};

/// The installed release.
pub fn version() -> Result<Version> {
    // SAFETY: it has no preconditions.
    Ok(Version::of_library(unsafe { (Api::get()?.cublasLtGetVersion)() }))
}

/// The arguments of `output = alpha * input * weight^T + beta * output`. Matrices are row-major.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// BF16, `[m, k]`.
    pub input: DeviceAddress,
    /// BF16, `[n, k]`.
    pub weight: DeviceAddress,
    /// `[m, n]`.
    pub output: DeviceAddress,
    /// [`Matmul::workspace_bytes`] of scratch, aligned to 256 bytes.
    pub workspace: DeviceAddress,
    /// The scale of the product.
    pub alpha: f32,
    /// The scale of the old output.
    pub beta: f32,
}

/// A product of one shape, with its algorithm chosen. Sums are kept in `f32`.
pub struct Matmul {
    api: &'static Api,
    handle: &'static Owned<cublasLtContext>,
    descriptors: Descriptors,
    algorithm: cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
}

impl Matmul {
    /// Chooses the best algorithm for `[m, n, k]`, or gives `None` if the library has none.
    pub fn plan(context: &Context, shape: [u32; 3], output: Output) -> Result<Option<Self>> {
        let api = Api::get()?;
        context.enter()?;
        let handle = handle(api, context)?;
        let descriptors = Descriptors::new(api, shape, output)?;
        let preference = preference(api)?;
        let mut best = MaybeUninit::<cublasLtMatmulHeuristicResult_t>::zeroed();
        let mut found = 0;
        // SAFETY: the objects are live, and there is room for the one result asked for.
        let search = unsafe {
            call!(
                api,
                cublasLtMatmulAlgoGetHeuristic(
                    handle.raw(),
                    descriptors.operation.raw(),
                    descriptors.weight.raw(),
                    descriptors.input.raw(),
                    descriptors.output.raw(),
                    descriptors.output.raw(),
                    preference.raw(),
                    1,
                    best.as_mut_ptr(),
                    &mut found,
                )
            )
        };
        match search {
            Err(Error::Call { code: NOT_SUPPORTED, .. }) => return Ok(None),
            search => search?,
        }
        // SAFETY: both fields are initialized integers. The status, an enum, is not read.
        let (algorithm, workspace_bytes) =
            unsafe { ((*best.as_ptr()).algo, (*best.as_ptr()).workspaceSize) };
        Ok((found > 0).then_some(Self { api, handle, descriptors, algorithm, workspace_bytes }))
    }

    /// The scratch that the algorithm needs, which may be none.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Enqueues the product.
    ///
    /// # Safety
    /// The operands have the planned sizes and [`ALIGNMENT`], are on the planned device and stay
    /// allocated until the product ends. Nothing else uses the workspace meanwhile.
    pub unsafe fn enqueue(&self, stream: &Stream, operands: &Operands) -> Result<()> {
        stream.context.enter()?;
        let descriptors = &self.descriptors;
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.api,
                cublasLtMatmul(
                    self.handle.raw(),
                    descriptors.operation.raw(),
                    &operands.alpha,
                    operands.weight,
                    descriptors.weight.raw(),
                    operands.input,
                    descriptors.input.raw(),
                    &operands.beta,
                    operands.output,
                    descriptors.output.raw(),
                    operands.output,
                    descriptors.output.raw(),
                    &self.algorithm,
                    operands.workspace,
                    self.workspace_bytes,
                    stream.raw.0,
                )
            )
        }
    }
}

/// The handle of a context, which must be current. It is never destroyed: that would synchronize
/// the whole device, and so break any capture under way.
fn handle(api: &Api, context: &Context) -> Result<&'static Owned<cublasLtContext>> {
    static HANDLES: Mutex<BTreeMap<i32, &Owned<cublasLtContext>>> = Mutex::new(BTreeMap::new());
    let mut handles = HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(handle) = handles.get(&context.device) {
        return Ok(handle);
    }
    // SAFETY: the two functions are a pair.
    let handle = unsafe { Owned::new(|raw| call!(api, cublasLtCreate(raw)), api.cublasLtDestroy) }?;
    Ok(handles.entry(context.device).or_insert(Box::leak(Box::new(handle))))
}
