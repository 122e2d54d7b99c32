//! Tensors that stack all experts.

use libmir_models::{Checkpoint, Encoding, bf16};
use safetensors::Dtype;
use serde_json::json;

use super::routed;
use crate::support::{CONFIG, Folder, Tensor, assert_mentions, fixture, values};

const GATE_UP: &str = "model.layers.0.mlp.experts.gate_up_proj";

/// gpt-oss in F32, where each element of the first layer's fused tensors is its own index.
fn numbered() -> Checkpoint {
    let folder = Folder::copy_of("gpt-oss").edit_tensors(|tensors| {
        for tensor in tensors.iter_mut().filter(|tensor| tensor.name.starts_with(GATE_UP)) {
            let indices = 0..tensor.shape.iter().product::<usize>();
            tensor.bytes = indices.flat_map(|index| (index as f32).to_le_bytes()).collect();
            tensor.dtype = Dtype::F32;
        }
    });
    folder.open().unwrap()
}

#[test]
fn any_rectangle_of_a_transposed_and_interleaved_expert_can_be_read() {
    let checkpoint = numbered();
    let up = &routed(checkpoint.spec(), 0).experts[4].up;
    let (outputs, inputs) = (2 * up.weight.rows, up.weight.columns);
    let matrix = checkpoint.matrix(&up.weight).unwrap();
    assert_eq!(matrix.name(), format!("{GATE_UP}[4, 1::2]"));
    for (rows, columns) in [(0..40, 0..56), (3..9, 5..50), (39..40, 55..56)] {
        let index = |row, column| ((4 * inputs + column) * outputs + 2 * row + 1) as f32;
        let expected: Vec<_> = (rows.clone())
            .flat_map(|row| columns.clone().map(move |column| index(row, column)))
            .collect();
        let (mut exact, mut rounded) = (vec![0.0; expected.len()], vec![bf16::NAN; expected.len()]);
        matrix.read_f32(rows.clone(), columns.clone(), &mut exact).unwrap();
        matrix.read_bf16(rows, columns, &mut rounded).unwrap();
        assert_eq!(exact, expected);
        assert!(rounded.into_iter().eq(expected.into_iter().map(bf16::from_f32)));
    }
    let bias = checkpoint.vector(up.bias.as_ref().unwrap()).unwrap();
    assert!(bias.into_iter().eq((4 * outputs + 1..5 * outputs).step_by(2).map(|at| at as f32)));
}

#[test]
fn interleaved_codes_are_the_same_in_any_range_of_rows() {
    let checkpoint = Checkpoint::open(fixture("gpt-oss-mxfp4")).unwrap();
    let up = checkpoint.matrix(&routed(checkpoint.spec(), 1).experts[5].up.weight).unwrap();
    let (all, last) = (up.read_quantized(0..96).unwrap(), up.read_quantized(67..96).unwrap());
    assert_eq!(all.codes[67 * 12..], last.codes);
    assert_eq!(all.scale_codes[67 * 3..], last.scale_codes);
    assert_eq!((up.encoding(), up.packed_bytes()), (Encoding::MxFp4, 96 * (48 + 3)));
}

#[test]
fn every_stored_byte_counts_once() {
    for name in ["gpt-oss", "gpt-oss-mxfp4", "granite-moe", "qwen3-moe-stacked", "gemma4"] {
        let mut stored = 0;
        let folder = Folder::copy_of(name).edit_tensors(|tensors| {
            stored = tensors.iter().map(|tensor| tensor.bytes.len() as u64).sum();
        });
        assert_eq!(folder.open().unwrap().stored_bytes(), stored, "{name}");
    }
}

#[test]
fn quantizing_rounds_the_experts_and_spares_the_routers() {
    for name in ["gpt-oss", "granite-moe", "mixtral"] {
        let dense = Checkpoint::open(fixture(name)).unwrap();
        let quantized = dense.clone().quantize("affine8-row".parse().unwrap()).unwrap();
        let layer = routed(dense.spec(), 1);
        let router = quantized.matrix(&layer.router.projection.weight).unwrap();
        assert_eq!(router.encoding(), Encoding::Dense);
        for projection in layer.experts[3].projections() {
            let [exact, rounded] = [&dense, &quantized].map(|one| one.matrix(&projection.weight));
            assert_eq!(rounded.as_ref().unwrap().encoding().bits(), Some(8));
            let (exact, rounded) = (values(exact.unwrap()), values(rounded.unwrap()));
            let step = exact.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
            assert!(
                exact.iter().zip(rounded).all(|(exact, rounded)| (exact - rounded).abs() < step)
            );
        }
    }
}

#[test]
fn a_bank_of_another_shape_is_refused_by_its_stored_name() {
    let refusal = |name, key: &str, value| {
        Folder::copy_of(name).edit_json(CONFIG, |config| config[key] = json!(value)).refusal()
    };
    let name = format!("`{GATE_UP}`");
    assert_mentions(
        &refusal("gpt-oss", "intermediate_size", 48),
        &[&name, "[6, 56, 80]", "[6, 56, 96]"],
    );
    assert_mentions(
        &refusal("qwen3-moe-stacked", "num_local_experts", 13),
        &[&name, "[13, 48, 32]"],
    );
    assert_mentions(
        &refusal("gpt-oss-mxfp4", "num_local_experts", 7),
        &[&format!("`{GATE_UP}_blocks`"), "[6, 192, 3, 16]", "[7, 192, 3, 16]"],
    );
}

#[test]
fn a_missing_tensor_is_named_in_the_layout_of_the_others() {
    for (model, tensor) in [
        ("gpt-oss", "mlp.experts.down_proj_bias"),
        ("gpt-oss", "self_attn.sinks"),
        ("gpt-oss-mxfp4", "mlp.experts.down_proj_scales"),
        ("qwen3-moe-stacked", "mlp.experts.gate_up_proj"),
        ("mixtral", "block_sparse_moe.experts.3.w3.weight"),
        ("mixtral", "block_sparse_moe.gate.weight"),
        ("gemma4", "layer_scalar"),
    ] {
        let tensor = format!("model.layers.1.{tensor}");
        let refusal = Folder::copy_of(model).without_tensor(&tensor).refusal();
        assert_mentions(&refusal, &[&format!("`{tensor}` is missing")]);
    }
}

#[test]
fn transposed_codes_are_refused() {
    let folder = Folder::copy_of("gpt-oss")
        .edit_json(CONFIG, |config| config["quantization_config"] = json!({"quant_method": "fp8"}))
        .edit_tensor(GATE_UP, |tensor| {
            tensor.dtype = Dtype::F8_E4M3;
            tensor.bytes.truncate(tensor.bytes.len() / 2);
        });
    assert_mentions(&folder.refusal(), &[GATE_UP, "transposed"]);
}

#[test]
fn gemma_4s_experts_may_be_numbered_modules_under_moe() {
    let whole = Checkpoint::open(fixture("gemma4-routed-multimodal")).unwrap();
    let experts = |checkpoint: &Checkpoint| {
        let all = routed(checkpoint.spec(), 1).experts.iter();
        let parts = all.flat_map(|expert| [&expert.gate, &expert.up, &expert.down]);
        parts.map(|part| values(checkpoint.matrix(&part.weight).unwrap())).collect::<Vec<_>>()
    };
    let folder = Folder::copy_of("gemma4-routed-multimodal").edit_tensors(|tensors| {
        let banks: Vec<_> = tensors.extract_if(.., |t| t.name.contains(".experts.")).collect();
        for bank in banks {
            let (layer, name) = bank.name.split_once(".experts.").unwrap();
            let parts = if name == "down_proj" { &["down"][..] } else { &["gate", "up"] };
            let shape = vec![bank.shape[1] / parts.len(), bank.shape[2]];
            let pieces = bank.bytes.chunks(bank.bytes.len() / bank.shape[0] / parts.len());
            for (index, bytes) in pieces.enumerate() {
                let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
                let name = format!("{layer}.moe.experts.{expert}.{part}_proj.weight");
                tensors.push(Tensor {
                    name,
                    dtype: bank.dtype,
                    shape: shape.clone(),
                    bytes: bytes.into(),
                });
            }
        }
    });
    assert_eq!(experts(&folder.open().unwrap()), experts(&whole));
}
