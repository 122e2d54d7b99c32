//! Which module gets which encoding.

use std::fs;

use libmir_models::{Checkpoint, Encoding, StoredType};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::synthetic::{compressed_tensors, config};
use crate::support::{CONFIG, Folder, Tensor, assert_mentions, fixture, random, values};

const SIDE_FILE: &str = "hf_quant_config.json";

fn encoding(checkpoint: &Checkpoint, module: &str) -> String {
    checkpoint.tensor(&format!("{module}.weight")).unwrap().encoding().to_string()
}

/// The last part of the name of each module that `settings` leave dense.
fn dense_modules(settings: Value) -> String {
    let checkpoint = random(&config([64, 64], settings), 0).unwrap();
    let matrices = checkpoint.spec().matrices().map(|spec| checkpoint.matrix(spec).unwrap());
    let dense = matrices.filter(|matrix| matrix.encoding() == Encoding::Dense);
    dense.map(|matrix| matrix.name().rsplit('.').nth(1).unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn an_override_changes_one_module() {
    let checkpoint = Checkpoint::open(fixture("mlx-affine-mixed")).unwrap();
    assert_eq!(encoding(&checkpoint, "model.layers.0.self_attn.o_proj"), "affine6-g64");
    assert_eq!(encoding(&checkpoint, "model.layers.1.self_attn.q_proj"), "affine4-g64");
}

#[test]
fn an_override_without_a_mode_is_affine_under_any_mode() {
    let checkpoint = Checkpoint::open(fixture("mlx-mxfp4")).unwrap();
    assert_eq!(encoding(&checkpoint, "model.layers.0.self_attn.v_proj"), "affine8-g32");
    assert_eq!(encoding(&checkpoint, "model.layers.0.self_attn.k_proj"), "mxfp4");
}

#[test]
fn a_lost_override_is_caught_by_the_packed_shape() {
    let folder = Folder::copy_of("mlx-affine-mixed").edit_json(CONFIG, |config| {
        config["quantization"]["model.layers.0.self_attn.o_proj"] = Value::Null;
    });
    assert_mentions(&folder.refusal(), &["layers.0.self_attn.o_proj.weight", "has shape"]);
}

#[test]
fn overrides_and_ignore_lists_survive_a_renamed_prefix() {
    let open = |settings: Value| {
        let mut config = json!({"text_config": config([64, 64], settings), "model_type": "gemma3"});
        config["text_config"]["model_type"] = "gemma3_text".into();
        random(&config, 0).unwrap()
    };
    let (stored, named) =
        ("language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj");
    assert_eq!(encoding(&open(json!({"bits": 4, named: {"bits": 6}})), stored), "affine6-g64");
    let ignoring = open(json!({"quant_method": "fp8", "modules_to_not_convert": [named]}));
    assert_eq!(encoding(&ignoring, stored), "dense");
    assert_eq!(encoding(&ignoring, &stored.replace("up", "down")), "fp8");
}

#[test]
fn ignore_lists_hold_names_wildcards_and_expressions() {
    for (entry, dense) in [
        ("model.layers.0.mlp.up_proj", "up_proj "),
        ("q_proj", "q_proj "),
        ("mlp.gate", ""),
        ("model.layers.0.mlp", "gate_proj up_proj down_proj "),
        ("model.layers.0.self_attn*", "q_proj k_proj v_proj o_proj "),
        ("*mlp.gate", ""),
        ("re:.*[kv]_proj$", "k_proj v_proj "),
        ("re:(?!.*self_attn).*n_proj", "down_proj "),
        ("re:k_proj", ""),
    ] {
        let settings =
            json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [entry]});
        assert_eq!(dense_modules(settings), format!("embed_tokens {dense}lm_head"), "{entry}");
    }
}

#[test]
fn plain_values_are_dense_though_no_list_names_them() {
    let folder = Folder::copy_of("compressed-nvfp4")
        .edit_json(CONFIG, |config| config["quantization_config"]["ignore"] = json!([]));
    let checkpoint = folder.open().unwrap();
    assert_eq!(encoding(&checkpoint, "model.layers.1.self_attn.q_proj"), "dense");
    assert_eq!(encoding(&checkpoint, "model.layers.0.self_attn.q_proj"), "nvfp4");
}

#[test]
fn codes_in_an_ignored_module_are_refused() {
    let folder = Folder::copy_of("modelopt-nvfp4")
        .edit_json(CONFIG, |config| config["quantization_config"]["ignore"] = json!(["*1.mlp*"]));
    assert_mentions(&folder.refusal(), &["layers.1.mlp.gate_proj.weight", "U8", "unquantized"]);
}

#[test]
fn the_most_specific_target_picks_the_group() {
    let mut settings =
        compressed_tensors("pack-quantized", json!({"num_bits": 4, "group_size": 32}));
    let groups = &mut settings["config_groups"];
    groups["group_1"] =
        json!({"targets": ["re:.*mlp"], "weights": {"num_bits": 8, "symmetric": false}});
    groups["group_2"] = json!({
        "targets": ["model.layers.0.mlp.up_proj", "Embedding"], "format": "float-quantized",
        "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    });
    let checkpoint = random(&config([64, 64], settings), 0).unwrap();
    assert_eq!(encoding(&checkpoint, "lm_head"), "affine4-g32 (symmetric)");
    assert_eq!(encoding(&checkpoint, "model.layers.0.mlp.gate_proj"), "affine8-g64 (zero points)");
    assert_eq!(encoding(&checkpoint, "model.layers.0.mlp.up_proj"), "fp8");
    assert_eq!(encoding(&checkpoint, "model.embed_tokens"), "fp8");
}

#[test]
fn gptq_rules_override_and_exclude() {
    let rules = json!({"-:.*o_proj": {}, r"+:.*\.mlp\.": {"bits": 8}});
    let settings = json!({
        "quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": rules,
        "lm_head": true,
    });
    assert_eq!(dense_modules(settings.clone()), "embed_tokens o_proj");
    let checkpoint = random(&config([64, 64], settings), 0).unwrap();
    assert_eq!(encoding(&checkpoint, "model.layers.0.mlp.up_proj"), "affine8-g32 (symmetric)");
}

#[test]
fn modelopt_mixes_precisions_by_module() {
    let layers = json!({
        "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
        "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    });
    let settings = json!({
        "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers,
    });
    assert_eq!(
        dense_modules(settings),
        "embed_tokens k_proj v_proj o_proj gate_proj down_proj lm_head"
    );
}

#[test]
fn modelopt_may_announce_itself_in_its_own_file_alone() {
    let as_saved_on_windows = |bytes| {
        format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into()
    };
    let folder = Folder::copy_of("modelopt-nvfp4")
        .edit_json(CONFIG, |config| config["quantization_config"] = Value::Null)
        .edit(SIDE_FILE, as_saved_on_windows);
    let expected = Checkpoint::open(fixture("modelopt-nvfp4")).unwrap().stored_types();
    assert_eq!(folder.open().unwrap().stored_types(), expected);

    fs::write(folder.path(SIDE_FILE), r#"{"quantization": {"quant_algo": "W4A8_AWQ"}}"#).unwrap();
    assert_mentions(&folder.refusal(), &[SIDE_FILE, "W4A8_AWQ", "q_proj.weight"]);
}

#[test]
fn projections_that_will_be_fused_keep_their_own_global_scales() {
    let set = |folder: Folder, module, scale: f32| {
        let name = format!("model.layers.0.mlp.{module}.weight_scale_2");
        folder.edit_tensor(&name, |tensor| tensor.bytes = scale.to_le_bytes().into())
    };
    let folder = set(set(Folder::copy_of("modelopt-nvfp4"), "gate_proj", 0.5), "up_proj", 2.0);
    let checkpoint = folder.open().unwrap();
    for (module, scale) in [("gate_proj", 0.5), ("up_proj", 2.0)] {
        let matrix = checkpoint.tensor(&format!("model.layers.0.mlp.{module}.weight")).unwrap();
        assert_eq!(matrix.read_quantized(3..80).unwrap().row_scales, [scale; 77]);
    }
}

#[test]
fn a_quantized_embedding_serves_as_the_head_and_counts_once() {
    let checkpoint = Checkpoint::open(fixture("mlx-nvfp4")).unwrap();
    let spec = checkpoint.spec();
    assert!(spec.has_tied_head());
    assert_eq!(checkpoint.matrix(&spec.head).unwrap().encoding(), Encoding::NvFp4);
    let elements: u64 = spec.matrices().map(|matrix| matrix.elements()).sum();
    assert_eq!(checkpoint.stored_types()[&StoredType::Quantized(Encoding::NvFp4)], elements);
    let vectors = 2 * (spec.parameter_count() - elements);
    assert_eq!(checkpoint.stored_bytes(), elements / 2 + elements / 16 + vectors);
}

#[test]
fn a_quantized_head_wins_over_the_tie_flag() {
    let tie = |config: &mut Value| config["tie_word_embeddings"] = true.into();
    let checkpoint = Folder::copy_of("mlx-mxfp4").edit_json(CONFIG, tie).open().unwrap();
    assert_eq!(checkpoint.matrix(&checkpoint.spec().head).unwrap().encoding(), Encoding::MxFp4);

    // This dialect stores no `lm_head.weight` at all.
    let query = "model.layers.0.self_attn.q_proj";
    let original = Checkpoint::open(fixture("compressed-int4")).unwrap();
    let rows = original.spec().layers[0].attention().unwrap().query.weight.rows;
    let folder = Folder::copy_of("compressed-int4")
        .edit_json(CONFIG, |config| {
            tie(config);
            config["vocab_size"] = rows.into();
            config["quantization_config"]["ignore"] = json!([]);
        })
        .without_tensor("lm_head.weight")
        .edit_tensor("model.embed_tokens.weight", |table| {
            (table.shape[0], table.bytes) = (rows, vec![0; rows * 256])
        })
        .edit_tensors(|tensors| {
            let mut head: Vec<_> =
                tensors.iter().filter(|t| t.name.starts_with(query)).cloned().collect();
            head.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(query, "lm_head"));
            tensors.extend(head);
        });
    let checkpoint = folder.open().unwrap();
    let head = values(checkpoint.matrix(&checkpoint.spec().head).unwrap());
    assert_eq!(head, values(original.tensor(&format!("{query}.weight")).unwrap()));
}

#[test]
fn mlx_keeps_a_multimodal_gemma_under_language_model() {
    let dense = Checkpoint::open(fixture("gemma3-multimodal")).unwrap();
    let (rows, columns) = (dense.spec().vocabulary, dense.spec().hidden_size);
    let modules = ["language_model.model.embed_tokens", "language_model.lm_head"];
    let parts =
        [("weight", Dtype::U32, columns / 8), ("scales", Dtype::F32, 1), ("biases", Dtype::F32, 1)];
    let zeros = |module| {
        parts.map(|(part, dtype, width)| {
            let (name, bytes) = (format!("{module}.{part}"), vec![0; 4 * rows * width]);
            Tensor { name, dtype, shape: vec![rows, width], bytes }
        })
    };
    let folder = Folder::copy_of("gemma3-multimodal")
        .edit_json(CONFIG, |config| config["quantization"] = json!({"bits": 4, "group_size": 32}))
        .without_tensor(&dense.spec().embedding.name)
        .edit_tensors(|tensors| tensors.extend(modules.into_iter().flat_map(zeros)));
    let checkpoint = folder.open().unwrap();
    assert_eq!(checkpoint.spec().head.name, "language_model.lm_head.weight");
    assert_eq!(modules.map(|module| encoding(&checkpoint, module)), ["affine4-g32"; 2]);
}
