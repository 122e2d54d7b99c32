//! Sessions whose KV pages are FP8.

use std::path::Path;

use libmir_models::{Checkpoint, bf16};
use libmir_reference::ReferenceModel;
use libmir_runtime::backend::Input;
use libmir_runtime::kv::KvElement;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::support::{ALL_LOGITS, Fixture, PAGE_SIZE, options, run, sequence, session, table};

fn logits(fixture: &Fixture, folder: &Path) -> Vec<f32> {
    let narrow = options().with_kv_element(KvElement::Fp8);
    let table = table(0, fixture.tokens.len());
    let prompt = [sequence(0, Input::Tokens(&fixture.tokens), &table)];
    run(&mut session(&Checkpoint::open(folder).unwrap(), narrow), &prompt, ALL_LOGITS).values
}

#[test]
fn fp8_pages_take_half_the_bytes_and_move_the_logits_a_little() {
    let fixture = Fixture::open("llama");
    let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
    let model = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
    let layers = model.spec().layers.iter().map(|layer| layer.attention().unwrap());
    let elements: usize = layers.map(|layer| 2 * layer.kv_heads * layer.head_size).sum();
    for (element, bytes) in [(KvElement::Fp8, 1), (KvElement::Bf16, 2)] {
        let page_bytes = model.page_bytes(&options().with_kv_element(element)).unwrap();
        assert_eq!(page_bytes, PAGE_SIZE * (elements * bytes + size_of::<u32>()));
    }

    let error = fixture.error(&logits(&fixture, &fixture.folder));
    // E4M3 has five mantissa bits fewer than BF16.
    assert!(error > 1e-3 && error < 32.0 * fixture.bf16_error, "{error}");
}

#[test]
fn keys_and_values_of_any_size_lose_as_little() {
    let fixture = Fixture::open("llama");
    for factor in [4096.0, 1.0 / 4096.0] {
        let mut copy = fixture.copy();
        let factors = [("k", factor), ("v", factor), ("q", 1.0 / factor), ("o", 1.0 / factor)];
        for (role, factor) in factors {
            let earlier = Fixture::open(copy.path());
            copy = earlier.with_tensors(&format!("{role}_proj.weight"), |bytes| {
                for value in bytes.as_chunks_mut().0 {
                    *value = (bf16::from_le_bytes(*value) * bf16::from_f32(factor)).to_le_bytes();
                }
            });
        }
        assert!(logits(&fixture, copy.path()) == logits(&fixture, &fixture.folder), "{factor}");
    }
}

#[test]
fn a_checkpoints_scales_are_used_under_each_tools_name() {
    let fixture = Fixture::open("llama");
    let bytes = std::fs::read(fixture.folder.join("model.safetensors")).unwrap();
    let error = |name: &str, scale: f32| {
        let (copy, scale) = (fixture.copy(), scale.to_le_bytes());
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let scale = TensorView::new(Dtype::F32, Vec::new(), &scale).unwrap();
        tensors.push((format!("model.layers.0.self_attn.{name}"), scale));
        safetensors::serialize_to_file(tensors, None, &copy.path().join("model.safetensors"))
            .unwrap();
        fixture.error(&logits(&fixture, copy.path())) / fixture.bf16_error
    };
    for name in ["k_scale", "v_scale", "kv_scale", "v_proj.v_scale", "k_proj.output_scale"] {
        // A calibration that is far too small shows, by what it clips.
        assert!(error(name, 0.02) < 32.0 && error(name, 1e-7) > 32.0, "{name}");
    }
}
