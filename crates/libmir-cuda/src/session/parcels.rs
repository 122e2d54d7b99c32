use bytemuck::Pod;
use mircuda::{DeviceBuffer, PinnedBuffer, Stream};

use crate::error::Result;

/// Pinning memory is slow, so this many buffers are kept for the next step.
const SPARES: usize = 2;

/// Copies to the host, of any number and size.
#[derive(Debug)]
pub(super) struct Parcels<T: Pod> {
    /// Each with the length of its copy.
    posted: Vec<(PinnedBuffer<T>, usize)>,
    spare: Vec<PinnedBuffer<T>>,
}

impl<T: Pod> Default for Parcels<T> {
    fn default() -> Self {
        Self { posted: Vec::new(), spare: Vec::new() }
    }
}

impl<T: Pod> Parcels<T> {
    /// Enqueues a copy, and returns its number.
    pub fn post(&mut self, stream: &Stream, values: &DeviceBuffer<T>) -> Result<usize> {
        let mut pinned = match self.spare.iter().position(|spare| spare.len() >= values.len()) {
            Some(index) => self.spare.remove(index),
            None => PinnedBuffer::new(stream.context(), values.len())?,
        };
        stream.copy_prefix_to_host(values, &mut pinned, values.len())?;
        self.posted.push((pinned, values.len()));
        Ok(self.posted.len() - 1)
    }

    /// Waits for a copy.
    pub fn open(&self, number: usize) -> Result<&[T]> {
        let (pinned, len) = &self.posted[number];
        Ok(&pinned.as_slice()?[..*len])
    }

    pub fn clear(&mut self) {
        if !self.posted.is_empty() {
            self.spare = self.posted.drain(..).take(SPARES).map(|(pinned, _)| pinned).collect();
        }
    }
}
