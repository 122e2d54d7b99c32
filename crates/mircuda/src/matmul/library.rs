//! The product on cuBLASLt.

use std::sync::Arc;

use mircuda_sys::{self as sys, cublaslt};

use super::DenseMatmulSpec;
use crate::order::Fenced;
use crate::{DeviceBuffer, MemoryPool, Result, Stream};

pub(super) struct LibraryProduct {
    matmul: cublaslt::Matmul,
    /// Fenced, so that one plan can run on several streams.
    workspace: Option<Arc<Fenced<DeviceBuffer<u8>>>>,
}

impl LibraryProduct {
    /// Gives `None` if cuBLASLt is not installed, or has no algorithm for the shape.
    pub(super) fn plan(
        stream: &Stream,
        spec: DenseMatmulSpec,
        output: cublaslt::Output,
    ) -> Result<Option<Self>> {
        let context = stream.context();
        let matmul = match cublaslt::Matmul::plan(context.raw(), spec.dimensions(), output) {
            Ok(Some(matmul)) => matmul,
            Ok(None) | Err(sys::Error::Missing { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let workspace = match matmul.workspace_bytes() {
            0 => None,
            bytes => {
                let buffer = MemoryPool::new(context)?.allocate(stream, bytes)?;
                Some(Arc::new(Fenced::new(context, buffer)?))
            }
        };
        Ok(Some(Self { matmul, workspace }))
    }

    /// # Safety
    /// The operands have the planned sizes and [`cublaslt::ALIGNMENT`], and know of this use.
    pub(super) unsafe fn execute(
        &self,
        stream: &Stream,
        [input, weight, output]: [sys::DeviceAddress; 3],
        alpha: f32,
        beta: f32,
    ) -> Result<()> {
        let fenced = self.workspace.as_ref();
        let workspace = fenced.map_or(Ok(0), |fenced| stream.address(fenced.memory()))?;
        let operands = cublaslt::Operands { input, weight, output, workspace, alpha, beta };
        // SAFETY: the caller's promise, and the fence keeps other work out of the workspace.
        let product = |raw: &sys::Stream| unsafe { self.matmul.enqueue(raw, &operands) };
        match fenced {
            Some(fenced) => stream.enqueue_using(fenced, product),
            None => stream.enqueue(product),
        }
    }
}
