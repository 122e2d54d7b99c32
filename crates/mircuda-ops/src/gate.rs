use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(GateKernel = "gate_rows"(params: params::GateParams));

const THREADS: u32 = 256;

/// Multiplies rows by the sigmoids of their gates, in place.
#[derive(Clone, Debug)]
pub struct SigmoidGate {
    kernel: TypedKernel<GateKernel>,
}

impl SigmoidGate {
    /// Loads the kernel, which serves every width.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::GATE, "gate_rows")? })
    }

    /// Enqueues that for `values`, which has a row for each of the `gates`.
    pub fn execute(
        &self,
        stream: &Stream,
        gates: &DeviceBuffer<bf16>,
        values: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.launch(stream, gates, Operand("gates", gates).rows(1)?, true, values)
    }

    /// Each of the `rows` of `source` ends in a gate for each element of its row of `values`.
    pub(crate) fn execute_by_element(
        &self,
        stream: &Stream,
        source: &DeviceBuffer<bf16>,
        rows: u32,
        values: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        self.launch(stream, source, rows, false, values)
    }

    fn launch(
        &self,
        stream: &Stream,
        source: &DeviceBuffer<bf16>,
        rows: u32,
        is_shared: bool,
        values: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let gates = Operand("gates", source);
        let features = Operand("values", values).is_apart_from(&gates)?.rows(rows)?;
        let (gate_stride, used) = (gates.rows(rows)?, if is_shared { 1 } else { features });
        check::at_most("the number of a row's gates", used as usize, gate_stride as usize)?;
        let params = params::GateParams {
            values: stream.pointer_mut(values)?,
            gates: stream.pointer(source)?.wrapping_add((gate_stride - used) as usize),
            features,
            gate_stride,
            is_shared: is_shared.into(),
        };
        // SAFETY: block r touches row r of the values and the end of row r of the gates.
        Ok(unsafe { self.kernel.launch(stream, embedded::blocks(rows, THREADS, 0), (params,)) }?)
    }
}
