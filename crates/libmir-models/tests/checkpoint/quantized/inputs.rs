//! Which products have their inputs rounded to FP8, and under which scales.

use libmir_models::InputScale::{self, Fixed, Group, Token};
use libmir_models::{Checkpoint, ProjectionSpec};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::synthetic::{UP, compressed_tensors, config, model, part, up};
use crate::support::{CONFIG, Folder, Tensor, assert_mentions, fixture, random};

const SHAPE: [usize; 2] = [32, 256];
const STORED: f32 = 0.375;
const ROUTED: &str = "compressed-qwen3-moe-fp8-static-128";

fn compressed(inputs: Value) -> Value {
    let weights = json!({"type": "float", "num_bits": 8, "strategy": "tensor"});
    let mut settings = compressed_tensors("float-quantized", weights);
    settings["config_groups"]["group_0"]["input_activations"] = inputs;
    settings["ignore"] = json!(["lm_head"]);
    settings
}

fn dynamic(strategy: &str, size: Option<usize>) -> Value {
    json!({"type": "float", "dynamic": true, "strategy": strategy, "group_size": size})
}

fn with(mut settings: Value, key: &str, value: Value) -> Value {
    settings[key] = value;
    settings
}

fn fp8(scheme: &str) -> Value {
    json!({"quant_method": "fp8", "activation_scheme": scheme})
}

fn blocks(scheme: &str, columns: usize) -> Value {
    with(fp8(scheme), "weight_block_size", json!([128, columns]))
}

fn modelopt(algorithm: &str) -> Value {
    json!({"quant_method": "modelopt", "quant_algo": algorithm})
}

/// A model whose `up_proj` alone is FP8, with a tensor of the given name for its inputs.
fn stored(settings: &Value, (name, scale): (&str, f32)) -> Folder {
    let shape = match settings["weight_block_size"][1].as_u64() {
        Some(columns) => [1, SHAPE[1] / columns as usize],
        None if settings["quant_algo"] == "FP8_PER_CHANNEL_PER_TOKEN" => [SHAPE[0], 1],
        None => [1, 1],
    };
    let parts = vec![
        part("weight", Dtype::F8_E4M3, &SHAPE, &[0_u8; SHAPE[0] * SHAPE[1]]),
        part("weight_scale", Dtype::F32, &shape, &vec![1.0_f32; shape[0] * shape[1]]),
        part(name, Dtype::F32, &[], &[scale]),
    ];
    model(SHAPE, settings.clone(), parts)
}

fn static_settings() -> [Value; 4] {
    [compressed(json!({"type": "float"})), modelopt("FP8"), fp8("static"), blocks("static", 128)]
}

fn scales(checkpoint: &Checkpoint) -> Vec<Option<InputScale>> {
    let matrices = checkpoint.spec().matrices();
    matrices.map(|spec| checkpoint.matrix(spec).unwrap().input_scale()).collect()
}

fn scale_of(checkpoint: &Checkpoint, spec: &ProjectionSpec) -> Option<InputScale> {
    checkpoint.matrix(&spec.weight).unwrap().input_scale()
}

#[test]
fn dynamic_scales_follow_from_the_settings_alone() {
    let token = || dynamic("token", None);
    for (settings, expected) in [
        (compressed(token()), Some(Token)),
        (compressed(dynamic("group", Some(128))), Some(Group)),
        (compressed(with(dynamic("group", Some(128)), "strategy", Value::Null)), Some(Group)),
        (compressed(Value::Null), None),
        (compressed(dynamic("tensor", None)), None),
        (compressed(dynamic("group", Some(64))), None),
        (compressed(with(dynamic("group", Some(128)), "dynamic", json!(false))), None),
        (compressed(with(dynamic("tensor_group", Some(128)), "dynamic", json!("local"))), None),
        (compressed(with(token(), "scale_dtype", json!("torch.uint8"))), None),
        (compressed(with(token(), "type", json!("int"))), None),
        (compressed(with(token(), "num_bits", json!(4))), None),
        (compressed(with(token(), "symmetric", json!(false))), None),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), Some(Token)),
        (blocks("dynamic", 128), Some(Group)),
        (blocks("dynamic", 64), None),
        (fp8("dynamic"), Some(Token)),
        (with(fp8("dynamic"), "act_group_size", json!(0)), None),
        (with(blocks("dynamic", 128), "act_bits", json!(16)), None),
        (json!({"quant_method": "fp8"}), None),
    ] {
        let from_file = stored(&settings, ("input_scale", STORED)).open().unwrap();
        assert_eq!(up(&from_file).input_scale(), expected, "{settings}");
        let made_up = random(&config(SHAPE, settings.clone()), 0).unwrap();
        assert_eq!(up(&made_up).input_scale(), expected, "{settings}");
        assert_eq!(up(&made_up).view(8..16).unwrap().input_scale(), expected);
    }
}

#[test]
fn a_fixed_scale_is_read_under_either_name_or_else_made_up() {
    for settings in static_settings() {
        let read = |name| up(&stored(&settings, (name, STORED)).open().unwrap()).input_scale();
        assert_eq!(read("input_scale"), Some(Fixed(STORED)), "{settings}");
        assert_eq!(read("activation_scale"), Some(Fixed(STORED)), "{settings}");
        assert_eq!(read("output_scale"), None, "{settings}");
        let made_up = random(&config(SHAPE, settings), 0).unwrap();
        assert!(matches!(up(&made_up).input_scale(), Some(Fixed(0.01..1.0))));
    }
}

#[test]
fn a_fixed_scale_must_be_finite_and_positive() {
    for settings in static_settings() {
        for scale in [0.0, -1.0, f32::INFINITY, f32::NAN] {
            let refusal = stored(&settings, ("input_scale", scale)).refusal();
            assert_mentions(&refusal, &[&format!("`{UP}.input_scale`"), "finite and positive"]);
        }
    }
}

#[test]
fn only_products_with_fp8_weights_round_their_inputs() {
    let mut four_bits = compressed(dynamic("token", None));
    four_bits["format"] = "pack-quantized".into();
    four_bits["config_groups"]["group_0"]["weights"] = json!({"num_bits": 4, "group_size": 128});
    for settings in [four_bits, modelopt("MXFP8"), modelopt("NVFP4")] {
        let checkpoint = random(&config(SHAPE, settings), 0).unwrap();
        assert!(scales(&checkpoint).iter().all(Option::is_none));
    }

    let mut everything = with(compressed(dynamic("token", None)), "ignore", json!(["k_proj"]));
    everything["config_groups"]["group_0"]["targets"] = json!(["Linear", "Embedding"]);
    let checkpoint = random(&config(SHAPE, everything), 0).unwrap();
    // The embedding, the queries and the keys come first, and the head last.
    assert_eq!(scales(&checkpoint)[..3], [None, Some(Token), None]);
    assert_eq!(scales(&checkpoint)[3..], [Some(Token); 6]);

    let latent = Checkpoint::open(fixture("fp8-block-deepseek-v3")).unwrap();
    let scale = |name| latent.tensor(&format!("model.layers.0.self_attn.{name}.weight")).unwrap();
    assert_eq!(scale("kv_a_proj_with_mqa").input_scale(), Some(Group));
    assert_eq!(scale("kv_b_proj").input_scale(), None);
}

/// Gives each stored input scale the value that `scale` has for its name.
fn rescaled(folder: Folder, scale: impl Fn(&str) -> f32) -> Folder {
    folder.edit_tensors(|tensors| {
        for tensor in tensors.iter_mut().filter(|it| it.name.ends_with("input_scale")) {
            let bytes = scale(&tensor.name).to_le_bytes().into();
            *tensor = Tensor { dtype: Dtype::F32, bytes, ..tensor.clone() };
        }
    })
}

#[test]
fn fused_projections_take_the_largest_of_their_scales() {
    let own = [("k_proj", 3.0), ("v_proj", 2.0), ("o_proj", 0.5), ("up_proj", 4.0), ("down", 0.25)];
    let scale = |name: &str| own.iter().find(|it| name.contains(it.0)).map_or(1.0, |it| it.1);
    let checkpoint = rescaled(Folder::copy_of("modelopt-fp8"), scale).open().unwrap();
    let expected = [3.0, 3.0, 3.0, 0.5, 4.0, 4.0, 0.25].map(|scale| Some(Fixed(scale)));
    assert_eq!(scales(&checkpoint)[1..], expected);
}

fn expert_scales(folder: &Folder) -> Vec<[Option<InputScale>; 3]> {
    let checkpoint = folder.open().unwrap();
    let experts = &checkpoint.spec().layers[0].feed_forward.routed().unwrap().experts;
    experts.iter().map(|it| it.projections().map(|spec| scale_of(&checkpoint, spec))).collect()
}

#[test]
fn the_experts_of_a_bank_take_the_largest_scale_or_none_if_one_lacks_its_own() {
    let own = [("experts.1.up_proj", 3.0), ("experts.3.down_proj", 2.0), ("self_attn", 9.0)];
    let scale = |name: &str| own.iter().find(|it| name.contains(it.0)).map_or(1.0, |it| it.1);
    let folder = rescaled(Folder::copy_of(ROUTED), scale);
    assert_eq!(expert_scales(&folder), [[3.0, 3.0, 2.0].map(|scale| Some(Fixed(scale))); 4]);
    let folder = folder.without_tensor("model.layers.0.mlp.experts.2.down_proj.input_scale");
    assert_eq!(expert_scales(&folder), [[Some(Fixed(3.0)), Some(Fixed(3.0)), None]; 4]);
}

#[test]
fn a_shared_expert_takes_the_scales_of_banks_that_it_fits() {
    let name = "fp8-block-deepseek-v3";
    let folder = Folder::copy_of(name)
        .edit_json(CONFIG, |it| it["quantization_config"]["activation_scheme"] = "static".into())
        .edit_tensors(|tensors| {
            let modules = tensors.iter().filter_map(|it| it.name.strip_suffix(".weight_scale_inv"));
            let scale = |module| Tensor {
                name: format!("{module}.input_scale"),
                ..part("", Dtype::F32, &[1], &[1.0_f32])
            };
            tensors.extend(modules.map(scale).collect::<Vec<_>>());
        });
    let own = [("shared_experts.up_proj", 3.0), ("experts.0.down_proj", 2.0)];
    let scale = |name: &str| own.iter().find(|it| name.contains(it.0)).map_or(1.0, |it| it.1);
    let folder = rescaled(folder, scale);
    let checkpoint = folder.open().unwrap();
    let routed = checkpoint.spec().layers[1].feed_forward.routed().unwrap();
    for expert in routed.experts.iter().chain([&routed.shared.as_ref().unwrap().mlp]) {
        let scales = expert.projections().map(|spec| scale_of(&checkpoint, spec));
        assert_eq!(scales, [3.0, 3.0, 2.0].map(|scale| Some(Fixed(scale))));
    }
}

#[test]
fn quantizing_to_fp8_rounds_by_token() {
    let dense = Checkpoint::open(fixture("qwen3-moe")).unwrap();
    let quantized = |format: &str| dense.clone().quantize(format.parse().unwrap()).unwrap();
    assert!(scales(&quantized("mxfp8")).iter().all(Option::is_none));
    let checkpoint = quantized("fp8");
    let routed = checkpoint.spec().layers.iter().find_map(|it| it.feed_forward.routed()).unwrap();
    assert_eq!(scale_of(&checkpoint, &routed.experts[1].down), Some(Token));
    assert_eq!(scale_of(&checkpoint, &routed.router.projection), None);
}

#[test]
fn bf16_activations_hold_whatever_comes_before_or_after() {
    let steps: [fn(Checkpoint) -> Checkpoint; 3] = [
        |it| it.with_drafter(fixture("llama")).unwrap(),
        |it| it.quantize("fp8".parse().unwrap()).unwrap(),
        |it| it.quantize_drafter("fp8".parse().unwrap()).unwrap(),
    ];
    let run = |steps: &[fn(_) -> _], start| steps.iter().fold(start, |it, step| step(it));
    let rounds = |checkpoint: Checkpoint| {
        [&checkpoint, checkpoint.drafter().unwrap()].map(|it| scales(it).contains(&Some(Token)))
    };
    let dense = Checkpoint::open(fixture("llama")).unwrap();
    assert_eq!(rounds(run(&steps, dense.clone())), [true; 2]);
    for (before, after) in (0..=steps.len()).map(|count| steps.split_at(count)) {
        assert_eq!(
            rounds(run(after, run(before, dense.clone()).with_bf16_activations())),
            [false; 2]
        );
    }
}
