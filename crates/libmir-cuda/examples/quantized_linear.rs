//! One product with a 4-bit weight: `cargo run --release --example quantized_linear`

use libmir_cuda::mircuda::bf16;
use libmir_cuda::{
    AffineQuantizedTensors, AffineQuantizedWeight, CudaBackend, CudaTensor, TensorType,
};

const TOKENS: usize = 3;
const INPUT: usize = 128;
const OUTPUT: usize = 32;
const GROUPS: usize = INPUT / 64;

fn main() -> libmir_cuda::Result<()> {
    let backend = CudaBackend::new(0)?;
    let (stream, pool) = (backend.stream(), backend.pool());

    // The tensors as MLX stores them, with eight codes in a word. Every value is 3 * 0.5 - 1.
    let codes = [0x33; OUTPUT * INPUT / 2];
    let for_each_group = |name, value| {
        let values = [bf16::from_f32(value); OUTPUT * GROUPS];
        CudaTensor::from_bf16(&backend, name, &[OUTPUT, GROUPS], &values)
    };
    let shape = [OUTPUT, INPUT / 8];
    let tensors = AffineQuantizedTensors {
        weight: &CudaTensor::from_bytes(&backend, "weight", TensorType::U32, &shape, &codes)?,
        scales: &for_each_group("scales", 0.5)?,
        biases: &for_each_group("biases", -1.0)?,
    };

    // Preparing repacks, loads kernels and allocates.
    let weight = AffineQuantizedWeight::new(&backend, tensors, INPUT)?;
    let config = weight.infer_config(1, INPUT, OUTPUT)?;
    let linear = backend.prepare_affine_quantized_bf16_qmm(TOKENS, config, 1)?;
    let input = pool.upload(stream, &[bf16::ONE; TOKENS * INPUT])?;
    let mut output = pool.allocate(stream, TOKENS * OUTPUT)?;

    // Executing only enqueues.
    linear.execute(&input, &weight, 0, &mut output)?;
    let sums = stream.read(&output)?;
    assert_eq!(sums, [bf16::from_f32(64.0); TOKENS * OUTPUT]);
    println!(
        "{} bits in groups of {}: each sum is {}",
        config.bits(),
        config.group_size(),
        sums[0]
    );
    Ok(())
}
