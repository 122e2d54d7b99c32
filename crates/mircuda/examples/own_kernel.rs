//! A kernel of one's own, captured in a graph: `cargo run --release --example own_kernel`
//!
//! It is compiled at run time, which needs NVRTC.

#![allow(unsafe_code)]

use mircuda::{
    CompileOptions, Compiler, Context, DeviceBuffer, LaunchConfig, MemoryPool, Stream, cuda_export,
    cuda_kernel_file,
};

const LEN: u32 = 1000;
const BLOCK: u32 = 256;

cuda_export!(Scale = "scale"(values: &mut DeviceBuffer<f32>, factor: f32, len: u32));

fn main() -> mircuda::Result<()> {
    let context = Context::new(0)?;
    let (stream, compiler) = (Stream::new(&context)?, Compiler::new(&context)?);
    let module =
        compiler.compile(cuda_kernel_file!("own_kernel.cu"), &CompileOptions::default())?;
    let scale = module.kernel::<Scale>()?;
    let mut values = MemoryPool::new(&context)?.upload(&stream, &[1.0; LEN as usize])?;

    let (grid, block) = ((LEN.div_ceil(BLOCK), 1, 1), (BLOCK, 1, 1));
    let config = LaunchConfig { grid, block, shared_memory_bytes: 0 };
    // SAFETY: the kernel touches `LEN` values, which the buffer has.
    let double =
        stream.capture(|on| unsafe { scale.launch(on, config, (&mut values, 2.0, LEN)) })?;

    // Capturing ran nothing. Each launch works on the buffer as it is then.
    for _ in 0..10 {
        double.launch(&stream)?;
    }
    let doubled = stream.read(&values)?;
    assert_eq!(doubled, [1024.0; LEN as usize]);
    println!("ten launches turn 1 into {}", doubled[0]);
    Ok(())
}
