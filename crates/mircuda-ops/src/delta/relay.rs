//! Decides when a prompt's chunks each get a block: see `kernels/delta/relay.cuh`.

use mircuda::{DeviceBuffer, MemoryPool, Stream};

use crate::Result;
use crate::params::{self, DELTA_CHUNK, DELTA_RELAY_COUNTERS, DELTA_RELAY_FLOATS, DELTA_RELAYS};

/// A head's chunks overlap at most this many times, since each waits for the state of the one before.
const OVERLAP: f32 = 3.0;
/// What handing on the state adds to a chunk's work.
const OVERHEAD: f32 = 1.2;

#[derive(Debug)]
pub(super) struct Relay {
    states: DeviceBuffer<f32>,
    counters: DeviceBuffer<u32>,
    /// How much faster a lone prompt runs with it.
    gain: f32,
}

impl Relay {
    /// There is none if the heads alone fill the GPU.
    pub fn prepare(pool: &MemoryPool, stream: &Stream, heads: usize) -> Result<Option<Self>> {
        let spare = stream.context().device().multiprocessors as f32 / heads as f32;
        let (gain, count) = (OVERLAP.min(spare / OVERHEAD), heads * DELTA_RELAYS as usize);
        if gain <= 1.0 {
            return Ok(None);
        }
        Ok(Some(Self {
            states: pool.allocate(stream, count * DELTA_RELAY_FLOATS as usize)?,
            counters: pool.allocate(stream, count * DELTA_RELAY_COUNTERS as usize)?,
            gain,
        }))
    }

    /// A relay takes its sequences one after another. Without it they run side by side.
    pub fn suits(&self, sequences: &[params::Sequence]) -> bool {
        let long = sequences.iter().map(|it| it.rows).filter(|&rows| rows > DELTA_CHUNK);
        let (total, longest) = (long.clone().sum::<u32>(), long.clone().max().unwrap_or(0));
        long.count() <= DELTA_RELAYS as usize && (total as f32) < self.gain * longest as f32
    }

    pub fn lend(
        &mut self,
        stream: &Stream,
        params: params::DeltaParams,
    ) -> Result<params::DeltaParams> {
        Ok(params::DeltaParams {
            relayed: stream.pointer_mut(&mut self.states)?,
            relay_counters: stream.pointer_mut(&mut self.counters)?,
            ..params
        })
    }
}
