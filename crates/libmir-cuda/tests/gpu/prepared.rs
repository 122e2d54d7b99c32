//! The prepared linear layers, norm, rotation and sampler.

use libmir_cuda::libmir_models::{RopeScaling, RopeSpec};
use libmir_cuda::libmir_runtime::backend::{Sampling, SamplingLogits};
use libmir_cuda::mircuda::bf16;
use libmir_cuda::{
    Bf16LinearPack, Bf16LinearPackWeights, CudaBackend, CudaTensor, DensePlanRequest, DenseRole,
    ExecutionPhase, TensorType, kernels,
};
use libmir_reference::{best_candidates, choose_token};

use crate::support::{
    Fixture, assert_refused, backend, backends, blank, random, read, relative_error, upload, widen,
};

const COLUMNS: usize = 192;
const BF16_ROUNDING: f32 = 1.0 / 256.0;

fn product(input: &[bf16], weight: &[bf16]) -> Vec<f32> {
    crate::support::product(&widen(input), &widen(weight), COLUMNS)
}

fn matrix(backend: &CudaBackend, name: &str, values: &[bf16]) -> CudaTensor {
    CudaTensor::from_bf16(backend, name, &[values.len() / COLUMNS, COLUMNS], values).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn linear_layers_serve_any_count_up_to_their_capacity() {
    let values = random(1, 75 * COLUMNS);
    for backend in backends() {
        let weight = matrix(&backend, "w", &values);
        let (phase, role) = (ExecutionPhase::Prefill, DenseRole::OutputHead);
        let request = DensePlanRequest {
            phase,
            role,
            tokens: 200,
            input_features: COLUMNS,
            output_features: 75,
        };
        let layers = [
            (backend.prepare_bf16_linear(200, COLUMNS, 75).unwrap(), [3, 200]),
            (backend.prepare_bf16_projection(request).unwrap(), [1, 40]),
            (backend.prepare_bf16_vector_linear(COLUMNS, 75).unwrap(), [1, 1]),
        ];
        let wide = backend.prepare_bf16_fp32_linear(200, COLUMNS, 75).unwrap();
        for (linear, rows) in
            layers.iter().flat_map(|(linear, counts)| counts.map(|rows| (linear, rows)))
        {
            let input = random(2, rows * COLUMNS);
            let (expected, input) = (product(&input, &values), upload(&backend, &input));
            let (mut narrow, mut sums) =
                (blank(&backend, rows * 75), upload(&backend, &vec![f32::NAN; rows * 75]));
            linear.execute(&input, &weight, &mut narrow).unwrap();
            wide.execute(&input, &weight, &mut sums).unwrap();
            assert!(relative_error(&read(&backend, &narrow), &expected) < BF16_ROUNDING);
            assert!(relative_error(&backend.stream().read(&sums).unwrap(), &expected) < 1e-5);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn linear_layers_share_their_scratch_until_the_last_is_dropped() {
    for backend in backends() {
        let prepare = |features| backend.prepare_bf16_linear(512, COLUMNS, features).unwrap();
        let (idle, first) = (backend.pool().used_bytes(), prepare(64));
        let with_one = backend.pool().used_bytes();
        let others = [128, 256].map(prepare);
        drop(first);
        assert!(with_one > idle);
        assert_eq!(backend.pool().used_bytes(), with_one);
        drop(others);
        assert_eq!(backend.pool().used_bytes(), idle);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pack_puts_its_projections_side_by_side() {
    let parts = [(1, 40), (2, 3), (3, 21)].map(|(seed, rows)| random(seed, rows * COLUMNS));
    let input = random(4, 5 * COLUMNS);
    for backend in backends() {
        let [q, k, v] = [0, 1, 2].map(|part| matrix(&backend, ["q", "k", "v"][part], &parts[part]));
        let pack =
            Bf16LinearPack::new(&backend, ExecutionPhase::Decode, 8, COLUMNS, [40, 3, 21]).unwrap();
        let (rows, mut output) = (upload(&backend, &input), blank(&backend, 5 * 64));
        let shuffled = Bf16LinearPackWeights::new(&backend, [&k, &q, &v]).unwrap();
        assert_refused(pack.execute(&rows, &shuffled, &mut output), "`k + q + v`");

        pack.execute(
            &rows,
            &Bf16LinearPackWeights::new(&backend, [&q, &k, &v]).unwrap(),
            &mut output,
        )
        .unwrap();
        assert!(
            relative_error(&read(&backend, &output), &product(&input, &parts.concat()))
                < BF16_ROUNDING
        );
        assert_eq!(pack.columns(), [0..40, 40..43, 43..64]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_tensor_or_count_is_named() {
    let backend = backend();
    let linear = backend.prepare_bf16_linear(2, COLUMNS, 4).unwrap();
    let execute = |rows: usize, weight: &CudaTensor| {
        linear.execute(&blank(&backend, rows * COLUMNS), weight, &mut blank(&backend, rows * 4))
    };
    let floats = CudaTensor::from_bytes(
        &backend,
        "floats",
        TensorType::F32,
        &[4, COLUMNS],
        &[0; 16 * COLUMNS],
    )
    .unwrap();
    assert!(
        floats.as_bf16().is_none() && floats.name() == "floats" && floats.shape() == [4, COLUMNS]
    );
    assert_refused(execute(1, &floats), "`floats` is F32 [4, 192], but must be dense [4, 192]");
    assert_refused(
        execute(1, &matrix(&backend, "tall", &random(1, 5 * COLUMNS))),
        "`tall` is Bf16 [5, 192]",
    );
    assert_refused(
        execute(3, &matrix(&backend, "fine", &random(1, 4 * COLUMNS))),
        "prepared for 2 rows",
    );
    assert_refused(
        CudaTensor::from_bytes(&backend, "short", TensorType::U32, &[3], &[0; 8]),
        "`short` is 8 bytes",
    );
    assert_refused(backend.prepare_bf16_linear(0, COLUMNS, 4), "rows is 0");
}

#[test]
#[ignore = "needs a GPU"]
fn a_norm_takes_its_weight_from_a_checkpoint() {
    let checkpoint = Fixture::open("llama").checkpoint;
    let spec = checkpoint.spec().final_norm.weight.as_ref().unwrap();
    let (weights, input) = (checkpoint.vector(spec).unwrap(), random(1, 3 * spec.len));
    let normed = widen(&input);
    let expected = normed.chunks(spec.len).flat_map(|row| {
        let rms =
            (row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32 + 0.1).sqrt();
        row.iter().zip(&weights).map(move |(value, weight)| value / rms * weight)
    });
    let expected: Vec<f32> = expected.collect();
    for backend in backends() {
        let weight = CudaTensor::from_checkpoint(&backend, &checkpoint, &spec.name).unwrap();
        let (norm, mut output) = (
            backend.prepare_rms_norm_bf16(8, spec.len, 0.1).unwrap(),
            blank(&backend, input.len()),
        );
        norm.execute(&upload(&backend, &input), &weight, &mut output).unwrap();
        assert!(relative_error(&read(&backend, &output), &expected) < BF16_ROUNDING);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_rotation_turns_each_pair_by_its_frequency() {
    let frequencies = RopeSpec::new(4, 100.0, RopeScaling::None).frequencies();
    let expected = [3f32.cos(), 0.3f32.cos(), 3f32.sin(), 0.3f32.sin(), 5.0, 6.0];
    for backend in backends() {
        let rope = backend
            .prepare_rope_bf16(kernels::RopeSpec::new(1, 6, frequencies.clone()).unwrap())
            .unwrap();
        let (input, mut output) = (
            upload(&backend, &[1.0, 1.0, 0.0, 0.0, 5.0, 6.0].map(bf16::from_f32)),
            blank(&backend, 6),
        );
        rope.execute(&input, &upload(&backend, &[3]), &mut output).unwrap();
        assert_eq!(read(&backend, &output), widen(&expected.map(bf16::from_f32)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_sampler_follows_the_reference() {
    let logits = random(1, 1000);
    let known = &widen(&logits)[..900];
    let seeded = SamplingLogits::Sample(Sampling::new(0.2, 100, 0.8, 5).unwrap());
    for backend in backends() {
        let (mut sampler, logits) =
            (backend.prepare_device_sampler_bf16(900).unwrap(), upload(&backend, &logits));
        sampler.set_position(10);
        for (policy, position) in
            [SamplingLogits::None, seeded, seeded, seeded, SamplingLogits::TopK { k: 9 }]
                .into_iter()
                .zip(10..)
        {
            sampler.sample(&logits, policy).unwrap();
            assert_eq!(
                backend.stream().read(sampler.selected()).unwrap(),
                [choose_token(known, policy, position)]
            );
        }
        assert_eq!(sampler.read_candidates().unwrap(), best_candidates(known, 9));
    }
}
