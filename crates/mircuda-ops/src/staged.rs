use bytemuck::Pod;
use mircuda::{DeviceBuffer, MemoryPool, PinnedBuffer, Stream};

use crate::{Error, check};

/// The host may run this many uploads ahead of the device before it waits.
const RING: usize = 3;

/// A capacity allows for the worst case, but pinned memory is scarce and slow to get.
const FIRST_PINNED_BYTES: usize = 256 * 1024;

/// A device buffer that the host refills while earlier work still runs.
///
/// Its address never changes, so a graph that reads it sees each new upload.
#[derive(Debug)]
pub struct StagedBuffer<T: Pod> {
    ring: Vec<PinnedBuffer<T>>,
    device: DeviceBuffer<T>,
}

impl<T: Pod> StagedBuffer<T> {
    /// Allocates `capacity` elements on the device. Their pinned copies on the host start at up to
    /// 256 KiB, and double when an upload needs more.
    pub fn new(pool: &MemoryPool, stream: &Stream, capacity: usize) -> Result<Self, Error> {
        let device = pool.allocate(stream, capacity)?;
        let len = capacity.min(FIRST_PINNED_BYTES / size_of::<T>().max(1));
        let ring = (0..RING).map(|_| PinnedBuffer::new(stream.context(), len));
        Ok(Self { ring: ring.collect::<Result<_, _>>()?, device })
    }

    /// Has `fill` write the first `len` elements, and enqueues their copy.
    pub fn upload<E: From<Error>>(
        &mut self,
        stream: &Stream,
        len: usize,
        fill: impl FnOnce(&mut [T]) -> Result<(), E>,
    ) -> Result<(), E> {
        check::at_most("the length of an upload", len, self.device.len())?;
        self.ring.rotate_left(1);
        let pinned = &mut self.ring[0];
        if pinned.len() < len {
            let grown = len.next_power_of_two().min(self.device.len());
            *pinned = PinnedBuffer::new(stream.context(), grown).map_err(Error::from)?;
        }
        fill(&mut pinned.as_mut_slice().map_err(Error::from)?[..len])?;
        Ok(stream.copy_prefix_to_device(pinned, &mut self.device, len).map_err(Error::from)?)
    }

    /// Enqueues a copy of `values` to the start of the buffer, and returns that part.
    pub fn write(&mut self, stream: &Stream, values: &[T]) -> Result<DeviceBuffer<T>, Error> {
        self.upload(stream, values.len(), |target| {
            target.copy_from_slice(values);
            Ok::<_, Error>(())
        })?;
        Ok(self.device.view(0..values.len())?)
    }

    /// The whole device buffer.
    pub fn device(&self) -> &DeviceBuffer<T> {
        &self.device
    }
}
