//! The prepared quantized products, and models that are quantized at load.

use libmir_cuda::kernels::{Epilogue, Linear};
use libmir_cuda::libmir_models::{Checkpoint, Quantization};
use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::mircuda::{DeviceBuffer, bf16, f16};
use libmir_cuda::{
    AffineQuantizedConfig, AffineQuantizedTensors, AffineQuantizedWeight, CudaBackend, CudaModel,
    CudaModelSession, CudaTensor, NvFp4Config, NvFp4Tensors, TensorType,
};
use libmir_reference::{ReferenceModel, ReferenceSession};
use serde_json::json;

use crate::support::{
    Fixture, assert_refused, backend, backends, blank, options, product, random, read,
    relative_error, table, upload, widen,
};

pub const FEATURES: usize = 21;
pub const COLUMNS: usize = 192;
/// The weights and the output are each rounded to BF16.
pub const TOLERANCE: f32 = 1.0 / 128.0;

pub fn tensor<T: bytemuck::Pod>(
    backend: &CudaBackend,
    name: &str,
    element: TensorType,
    shape: &[usize],
    values: &[T],
) -> CudaTensor {
    CudaTensor::from_bytes(backend, name, element, shape, bytemuck::cast_slice(values)).unwrap()
}

/// Random bytes, and the 4-bit codes in them.
fn codes(rows: usize) -> (Vec<u8>, Vec<u8>) {
    let mut bytes = vec![0; rows * COLUMNS / 2];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let codes = bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect();
    (bytes, codes)
}

/// Checks a product of `rows` random rows against the weight's `values`.
fn assert_product(
    backend: &CudaBackend,
    rows: usize,
    (values, columns): (&[f32], usize),
    execute: impl FnOnce(&DeviceBuffer<bf16>, &mut DeviceBuffer<bf16>),
) {
    let input = random(2, rows * columns);
    let expected = product(&widen(&input), values, columns);
    let mut output = blank(backend, expected.len());
    execute(&upload(backend, &input), &mut output);
    assert!(relative_error(&read(backend, &output), &expected) < TOLERANCE);
}

#[test]
#[ignore = "needs a GPU"]
fn affine_products_pick_one_matrix_of_a_stack() {
    let (bytes, codes) = codes(2 * FEATURES);
    let scales: Vec<f16> =
        widen(&random(3, 2 * FEATURES * 3)).into_iter().map(f16::from_f32).collect();
    let biases: Vec<f32> = scales.iter().map(|scale| scale.to_f32() * -7.0).collect();
    let value = |(index, &code): (usize, &u8)| {
        f32::from(code) * scales[index / 64].to_f32() + biases[index / 64]
    };
    let values: Vec<f32> = codes.iter().enumerate().map(value).collect();
    for backend in backends() {
        let tensors = AffineQuantizedTensors {
            weight: &tensor(&backend, "w", TensorType::U32, &[2, FEATURES, COLUMNS / 8], &bytes),
            scales: &tensor(&backend, "s", TensorType::F16, &[2, FEATURES, 3], &scales),
            biases: &tensor(&backend, "b", TensorType::F32, &[2, FEATURES, 3], &biases),
        };
        let weight = AffineQuantizedWeight::new(&backend, tensors, COLUMNS).unwrap();
        let config = weight.infer_config(2, COLUMNS, FEATURES).unwrap();
        assert_eq!((config.bits(), config.group_size()), (4, 64));
        assert_eq!(config, AffineQuantizedConfig::new(COLUMNS, FEATURES, 64, 4).unwrap());

        let linear =
            backend.prepare_affine_quantized_bf16_linear(COLUMNS, FEATURES, 2, 64, 4).unwrap();
        let qmm = backend.prepare_affine_quantized_bf16_qmm(50, config, 2).unwrap();
        for (product, rows, matrix) in [(&linear, 1, 1), (&qmm, 5, 0), (&qmm, 50, 1)] {
            let values = &values[matrix * FEATURES * COLUMNS..][..FEATURES * COLUMNS];
            assert_product(&backend, rows, (values, COLUMNS), |input, output| {
                product.execute(input, &weight, matrix, output).unwrap()
            });
        }

        assert_refused(
            qmm.execute(&blank(&backend, COLUMNS), &weight, 2, &mut blank(&backend, FEATURES)),
            "number of a matrix is 2",
        );
        assert_refused(weight.infer_config(1, COLUMNS, FEATURES), "`w` is [2, 21, 192]");
        assert_refused(AffineQuantizedWeight::new(&backend, tensors, 100), "`w`");
        assert_refused(
            AffineQuantizedWeight::new(
                &backend,
                AffineQuantizedTensors { biases: tensors.weight, ..tensors },
                COLUMNS,
            ),
            "`w` is U32",
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_nvfp4_product_applies_both_scales() {
    let (bytes, codes) = codes(FEATURES);
    let scales: Vec<_> = [(0x38_u8, 1.0), (0x44, 3.0), (0x28, 0.25)]
        .into_iter()
        .cycle()
        .take(codes.len() / 16)
        .collect();
    let fp4 = |code: u8| {
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)]
            * if code < 8 { 1.0 } else { -1.0 }
    };
    let values: Vec<f32> = codes
        .iter()
        .enumerate()
        .map(|(index, &code)| fp4(code) * scales[index / 16].1 * 0.3)
        .collect();
    let scale_codes: Vec<u8> = scales.iter().map(|scale| scale.0).collect();
    for backend in backends() {
        let tensors = NvFp4Tensors {
            weight: &tensor(&backend, "w", TensorType::U8, &[FEATURES, COLUMNS / 2], &bytes),
            scales: &tensor(&backend, "s", TensorType::U8, &[FEATURES, COLUMNS / 16], &scale_codes),
            global_scale: &tensor(&backend, "g", TensorType::F32, &[], &[0.3_f32]),
        };
        let prepare = |columns| {
            backend.prepare_nvfp4_bf16_linear(40, NvFp4Config::new(columns, FEATURES)?, tensors)
        };
        let linear = prepare(COLUMNS).unwrap();
        for rows in [1, 40] {
            assert_product(&backend, rows, (&values, COLUMNS), |input, output| {
                linear.execute(input, output).unwrap()
            });
        }
        assert_refused(prepare(96), "`w` is U8 [21, 96], but must be U8 [21, 48]");
        assert_refused(prepare(100), "multiple of 16");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn weights_load_packed_from_a_checkpoint() {
    let [mlx, awq] = ["mlx-affine4-f16", "awq-4bit"].map(|name| Fixture::open(name).checkpoint);
    let down = |checkpoint: &Checkpoint| {
        let spec = &checkpoint.spec().layers[0].projections().last().unwrap().weight;
        let mut values = vec![0.0; spec.rows * spec.columns];
        checkpoint
            .matrix(spec)
            .unwrap()
            .read_f32(0..spec.rows, 0..spec.columns, &mut values)
            .unwrap();
        (spec.clone(), values)
    };
    for backend in backends() {
        let (spec, values) = down(&mlx);
        let weight = AffineQuantizedWeight::from_checkpoint(&backend, &mlx, &spec.name).unwrap();
        let qmm = backend
            .prepare_affine_quantized_bf16_qmm(
                4,
                weight.infer_config(1, spec.columns, spec.rows).unwrap(),
                1,
            )
            .unwrap();
        assert_product(&backend, 4, (&values, spec.columns), |input, output| {
            qmm.execute(input, &weight, 0, output).unwrap()
        });

        let (spec, values) = down(&awq);
        assert_refused(
            AffineQuantizedWeight::from_checkpoint(&backend, &awq, &spec.name),
            &spec.name,
        );
        let weight = backend.load_weight(&awq, &spec.name).unwrap();
        let linear = Linear::compile(backend.compiler(), weight.layout(), Epilogue::new()).unwrap();
        assert_product(&backend, 4, (&values, spec.columns), |input, output| {
            linear.execute(backend.stream(), input, &weight, output).unwrap()
        });
    }
}

fn all_logits(mut session: impl Executor, tokens: &[u32]) -> Vec<f32> {
    let table = table(0, tokens.len());
    let sequences =
        [SequenceStep::new(Uuid::nil(), Input::Tokens(tokens), &table, SamplingLogits::Full)];
    session
        .enqueue(&Step::new(&sequences).with_readback(Readback::Logits(Positions::All)))
        .unwrap();
    session.read().unwrap().values
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_quantized_at_load_matches_the_reference() {
    let fixture = Fixture::open("llama");
    let backends: Vec<_> = backends().collect();
    for format in Quantization::all() {
        let checkpoint = fixture.checkpoint.clone().quantize(format).unwrap();
        let unrounded = checkpoint.clone().with_bf16_activations();
        let [rounded, expected] = [&checkpoint, &unrounded].map(|checkpoint| {
            let reference = ReferenceModel::load(checkpoint, |_, _| {}).unwrap();
            all_logits(ReferenceSession::new(&reference, options(1)).unwrap(), &fixture.tokens)
        });
        // It is zero unless the format rounds inputs to FP8.
        let fp8_error = relative_error(&rounded, &expected);
        let mut cases = vec![(&checkpoint, fixture.tolerance() + fp8_error)];
        cases.extend((fp8_error > 0.0).then_some((&unrounded, fixture.tolerance())));
        for backend in &backends {
            for &(checkpoint, tolerance) in &cases {
                let model = CudaModel::load(backend, checkpoint, |_, _| {}).unwrap();
                let actual =
                    all_logits(CudaModelSession::new(&model, options(1)).unwrap(), &fixture.tokens);
                assert!(relative_error(&actual, &expected) <= tolerance, "{format}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn weights_stay_within_five_percent_of_their_packed_size() {
    let sizes = json!({ "hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128, "num_hidden_layers": 1 });
    let (dense, backend) = (Fixture::open("llama").resized(sizes.clone()), backend());
    let quantized = Quantization::all()
        .map(|format| (format.to_string(), dense.clone().quantize(format).unwrap()));
    let with_zero_points = [2, 3, 4, 8].map(|bits| {
        let mut config = sizes.clone();
        config["quantization_config"] =
            json!({ "quant_method": "gptq", "bits": bits, "group_size": 32, "sym": false });
        (format!("GPTQ in {bits} bits"), Fixture::open("llama").resized(config))
    });
    for (format, checkpoint) in quantized.chain(with_zero_points) {
        let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
        assert!(model.device_bytes() <= backend.pool().used_bytes());
        assert!(
            backend.pool().used_bytes() as f64 <= checkpoint.stored_bytes() as f64 * 1.05,
            "{format}"
        );
    }
}
