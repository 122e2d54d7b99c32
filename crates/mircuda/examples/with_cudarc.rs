//! Shares a context, a stream and buffers with cudarc: `cargo run --release --example with_cudarc`

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DevicePtr};
use mircuda::{Context, DenseMatmulPlan, DenseMatmulSpec, DeviceBuffer, MemoryPool, Stream, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Both libraries open the GPU's primary context, so an address means the same to both.
    let (context, their_context) = (Context::new(0)?, CudaContext::new(0)?);
    let (stream, pool) = (Stream::new(&context)?, MemoryPool::new(&context)?);

    // One stream orders the work of both.
    // SAFETY: `stream` is declared first, so it outlives all that cudarc makes on it.
    let their_stream = unsafe { their_context.wrap_borrowed_stream(stream.raw_handle()?.cast()) };

    // cudarc fills a buffer of ours.
    let mut input = pool.allocate::<bf16>(&stream, 2)?;
    let address = stream.pointer_mut(&mut input)? as u64;
    // SAFETY: the buffer has two 16-bit elements, and `ManuallyDrop` keeps cudarc from freeing it.
    let mut lent = ManuallyDrop::new(unsafe { their_stream.upgrade_device_ptr::<u16>(address, 2) });
    their_stream
        .memcpy_htod(&[1.0, 2.0].map(|value| bf16::from_f32(value).to_bits()), &mut *lent)?;
    ManuallyDrop::into_inner(lent).leak();

    // Our product writes to a slice of cudarc's.
    let sums = Arc::new(their_stream.alloc_zeros::<f32>(2)?);
    let pointer = sums.device_ptr(&their_stream).0 as *mut f32;
    // SAFETY: the slice has two elements, and all work on it is on the shared stream.
    let mut output = unsafe { DeviceBuffer::from_raw_parts(&stream, pointer, 2, sums.clone()) }?;
    let weight = pool.upload(&stream, &[3.0, 4.0, 5.0, 6.0].map(bf16::from_f32))?;
    let plan = DenseMatmulPlan::new(&context, &stream, DenseMatmulSpec::new(1, 2, 2)?)?;
    plan.execute(&stream, &input, &weight, &mut output, 1.0, 0.0)?;

    let values = their_stream.clone_dtoh(&*sums)?;
    stream.synchronize()?;
    assert_eq!(values, [11.0, 17.0]);
    println!("cudarc reads {values:?}");
    Ok(())
}
