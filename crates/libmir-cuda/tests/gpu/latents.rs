//! Latent attention at published sizes, and in prompts long enough to expand.

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_runtime::SessionOptions;
use libmir_cuda::libmir_runtime::kv::KvElement;
use libmir_cuda::{CudaModel, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession};
use serde_json::json;

use crate::support::{Fixture, backends, batch_logits, relative_error};

/// One dense layer, so that no tie between experts can get in the way.
fn model([heads, latent, plain, turned, value]: [usize; 5]) -> Checkpoint {
    Fixture::open("deepseek-v3").resized(json!({
        "num_hidden_layers": 1, "max_position_embeddings": 32768, "num_attention_heads": heads,
        "num_key_value_heads": heads, "kv_lora_rank": latent, "qk_nope_head_dim": plain,
        "qk_rope_head_dim": turned, "v_head_dim": value,
    }))
}

fn prompt(length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(length as u64);
    (0..length).map(|_| rng.u32(..96)).collect()
}

#[track_caller]
fn assert_rows(actual: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32) {
    let (actual, expected) = (actual.concat(), expected.concat());
    assert_eq!(actual.len(), expected.len());
    for (row, (actual, expected)) in actual.chunks(96).zip(expected.chunks(96)).enumerate() {
        let error = relative_error(actual, expected);
        assert!(error <= tolerance, "row {row} is off by {error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn absorbed_and_expanded_sequences_side_by_side_match_the_reference() {
    let (prompts, options) = ([3, 290, 1, 40, 256, 1].map(prompt), SessionOptions::new());
    let tolerance = Fixture::open("deepseek-v3").tolerance();
    for sizes in [[20, 512, 192, 64, 256], [40, 512, 128, 64, 128], [3, 40, 264, 8, 24]] {
        let checkpoint = model(sizes);
        let reference = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
        let expected = batch_logits(ReferenceSession::new(&reference, options).unwrap(), &prompts);
        for backend in backends() {
            let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
            for rows in [1, 37, 1024] {
                println!("{sizes:?} in steps of {rows}");
                let session = CudaModelSession::new(&model, options.with_max_rows(rows)).unwrap();
                assert_rows(&batch_logits(session, &prompts), &expected, tolerance);
            }
        }
    }
}

/// A deterministic session neither expands a context nor splits it. The last step is a decode.
#[test]
#[ignore = "needs a GPU"]
fn a_context_of_several_stretches_matches_one_that_stays_whole() {
    let (checkpoint, prompts) = (model([4, 64, 32, 16, 32]), [prompt(17 * 1000 + 1)]);
    let tolerance = Fixture::open("deepseek-v3").tolerance();
    for backend in backends() {
        let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
        for element in [KvElement::Bf16, KvElement::Fp8] {
            let options = SessionOptions::new().with_capacity(1, 18_000).with_max_rows(1000);
            let [actual, expected] = [false, true].map(|is_deterministic| {
                let options = options.with_kv_element(element).with_deterministic(is_deterministic);
                batch_logits(CudaModelSession::new(&model, options).unwrap(), &prompts)
            });
            assert_rows(&actual, &expected, tolerance);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_latents_cost_what_they_do_on_the_reference() {
    let (checkpoint, prompts) = (model([5, 128, 32, 32, 32]), [prompt(270)]);
    let narrow = SessionOptions::new().with_kv_element(KvElement::Fp8);
    let reference = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
    let [exact, rounded] = [SessionOptions::new(), narrow].map(|options| {
        batch_logits(ReferenceSession::new(&reference, options).unwrap(), &prompts).concat()
    });
    let tolerance = relative_error(&rounded, &exact) + Fixture::open("deepseek-v3").tolerance();
    for backend in backends() {
        let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
        for rows in [1, 7, 512] {
            let session = CudaModelSession::new(&model, narrow.with_max_rows(rows)).unwrap();
            let error = relative_error(&batch_logits(session, &prompts).concat(), &exact);
            assert!(error <= tolerance, "off by {error} in steps of {rows}");
        }
    }
}
