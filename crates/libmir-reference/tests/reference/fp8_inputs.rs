//! Products that round their inputs to FP8. That they round as the tools do is among the fixtures' tests.

use std::fs;

use libmir_models::{Checkpoint, InputScale, bf16};
use serde_json::{Value, json};

use crate::support::{Fixture, MODELS, checkpoint_logits, logits_in_chunks};

/// Ten times what the reference is allowed.
const NOTICED: f32 = 1e-2;

fn input_scales(checkpoint: &Checkpoint) -> Vec<InputScale> {
    let matrices = checkpoint.spec().matrices();
    matrices.filter_map(|spec| checkpoint.matrix(spec).unwrap().input_scale()).collect()
}

/// The error of a fixture in whose settings of quantization a JSON pointer has another value.
fn error_with(name: &str, (pointer, value): (&str, Value)) -> f32 {
    let fixture = Fixture::open(name);
    let copy = fixture.copy();
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    *config["quantization_config"].pointer_mut(pointer).unwrap() = value;
    fs::write(path, config.to_string()).unwrap();
    assert!(!input_scales(&Checkpoint::open(copy.path()).unwrap()).is_empty());
    fixture.error(&logits_in_chunks(copy.path(), &fixture.tokens, usize::MAX))
}

#[test]
fn without_rounding_a_fixture_has_its_unrounded_logits_and_misses_the_tools() {
    let mut checked = 0;
    for name in fs::read_dir(MODELS).unwrap().map(|entry| entry.unwrap().file_name()) {
        let fixture = Fixture::open(&name);
        let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
        let unrounded = Fixture::unrounded(&name);
        assert_eq!(input_scales(&checkpoint).is_empty(), unrounded.is_none(), "{name:?}");
        let Some(unrounded) = unrounded else { continue };

        let logits = checkpoint_logits(&checkpoint.with_bf16_activations(), &fixture.tokens, 11);
        let (near, far) = (unrounded.error(&logits), fixture.error(&logits));
        assert!(near < 1e-3 && far > NOTICED, "{name:?} is off by {near} and {far}");
        checked += 1;
    }
    assert!(checked >= 6);
}

#[test]
fn another_kind_of_scale_is_noticed() {
    let dynamic = |strategy: &str, size: Option<usize>| {
        let inputs =
            json!({"type": "float", "dynamic": true, "strategy": strategy, "group_size": size});
        ("/config_groups/group_0/input_activations", inputs)
    };
    for (name, change) in [
        ("compressed-fp8-static-128", dynamic("token", None)),
        ("compressed-qwen3-moe-fp8-static-128", dynamic("token", None)),
        ("compressed-fp8-channel", dynamic("group", Some(128))),
        ("compressed-fp8-block-128", dynamic("token", None)),
        ("fp8-block-qwen3-moe-128", ("/act_group_size", json!(-1))),
    ] {
        let error = error_with(name, change);
        assert!(error > NOTICED, "{name} is off by only {error}");
    }
}

#[test]
fn another_fixed_scale_of_a_bank_is_noticed() {
    let fixture = Fixture::open("compressed-qwen3-moe-fp8-static-128");
    let larger = |bytes: &mut [u8]| bytes.copy_from_slice(&bf16::from_f32(0.3).to_le_bytes());
    let copy = fixture.with_tensors("experts.2.down_proj.input_scale", larger);
    let error = fixture.error(&logits_in_chunks(copy.path(), &fixture.tokens, usize::MAX));
    assert!(error > NOTICED, "{error}");
}
