//! A mixture-of-experts layer from public operations: `cargo run --release --example routed_layer`
//!
//! The choice of experts stays on the device, so one graph serves any input.

use libmir_cuda::kernels::{
    Epilogue, ExpertBank, ExpertChoice, ExpertMlpOperands, Experts, ExpertsSpec, Linear,
    RouterOperands, RouterSettings, Weight, WeightLayout, Weighting,
};
use libmir_cuda::mircuda::bf16;
use libmir_cuda::{CudaBackend, GatedActivation, Result};

const TOKENS: usize = 3;
const HIDDEN: usize = 64;
const WIDTH: usize = 128;
const EXPERTS: usize = 4;
const SELECTIONS: usize = 2;

fn main() -> Result<()> {
    let backend = CudaBackend::new(0)?;
    let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());

    // Expert e scores e, and turns a row of ones into a row of silu(1) * e.
    let scores: Vec<_> =
        (0..EXPERTS).flat_map(|expert| rows_that_sum_to(expert, 1, HIDDEN)).collect();
    let scores = Weight::from_bf16(stream, pool.upload(stream, &scores)?, EXPERTS, HIDDEN)?;
    let gate_up = bank(&backend, WeightLayout::gated(WIDTH, HIDDEN)?, |_| {
        rows_that_sum_to(1, 2 * WIDTH, HIDDEN)
    })?;
    let down = bank(&backend, WeightLayout::new(HIDDEN, WIDTH)?, |expert| {
        rows_that_sum_to(expert, HIDDEN, WIDTH)
    })?;

    let scorer = Linear::compile(compiler, scores.layout(), Epilogue::new())?;
    let settings = &RouterSettings::new(SELECTIONS, Weighting::AmongSelected);
    let spec = ExpertsSpec::new(TOKENS, SELECTIONS, EXPERTS, WIDTH)?;
    let mut experts = Experts::prepare(compiler, pool, stream, spec)?;

    let input = &pool.upload(stream, &[bf16::ONE; TOKENS * HIDDEN])?;
    let logits = &mut pool.allocate(stream, TOKENS * EXPERTS)?;
    let selected = &mut pool.allocate(stream, TOKENS * SELECTIONS)?;
    let weights = &mut pool.allocate(stream, TOKENS * SELECTIONS)?;
    let output = &mut pool.allocate(stream, TOKENS * HIDDEN)?;

    let layer = stream.capture(|stream| {
        scorer.execute(stream, input, &scores, logits)?;
        let mut operands = ExpertMlpOperands {
            input,
            norm: None,
            choice: ExpertChoice::FromLogits(RouterOperands {
                logits,
                settings,
                selected,
                weights,
            }),
            gate_up: &gate_up,
            activation: GatedActivation::Silu,
            down: &down,
            epilogue: Epilogue::new(),
            output,
            normed: None,
        };
        experts.mlp(stream, &mut operands)
    })?;
    layer.launch(stream)?;

    // 0.731 * (0.731 * 3 + 0.269 * 2) is nearly 2.
    assert!(stream.read(output)?.iter().all(|value| (value.to_f32() - 2.0).abs() < 0.02));
    println!("experts {:?}, with weights {:.3?}", stream.read(selected)?, stream.read(weights)?);
    Ok(())
}

/// One matrix of `layout` for each expert. A gated one has its gate rows and then its up rows.
fn bank(
    backend: &CudaBackend,
    layout: WeightLayout,
    values_of: impl Fn(usize) -> Vec<bf16>,
) -> Result<ExpertBank> {
    let mut builder = backend.weight_builder(layout.with_matrices(EXPERTS)?)?;
    for expert in 0..EXPERTS {
        builder.select_matrix(expert)?;
        builder.write_rows(0, &backend.pool().upload(backend.stream(), &values_of(expert))?)?;
    }
    Ok(ExpertBank::new(backend.compiler(), builder.finish()?)?)
}

fn rows_that_sum_to(sum: usize, rows: usize, columns: usize) -> Vec<bf16> {
    vec![bf16::from_f32(sum as f32 / columns as f32); rows * columns]
}
