//! Models with layers that keep a state.

use libmir_cuda::libmir_runtime::SessionOptions;
use libmir_cuda::libmir_runtime::backend::check_contract;
use libmir_cuda::libmir_runtime::kv::KvElement;
use libmir_cuda::{CudaModel, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession};
use serde_json::json;

use crate::support::{Fixture, backends, batch_logits, options, relative_error};

#[test]
#[ignore = "needs a GPU"]
fn logits_match_transformers_in_any_chunks_and_in_states_that_were_used_before() {
    let rounding = Fixture::with_states(true).into_iter().filter(Fixture::rounds_inputs);
    let unrounded = rounding.map(Fixture::with_bf16_activations);
    for fixture in Fixture::with_states(true).into_iter().chain(unrounded) {
        let prompts =
            [fixture.tokens.len(), 1, 9, 30, 2, 66].map(|length| &fixture.tokens[..length]);
        for backend in backends() {
            let model = fixture.model(&backend);
            for rows in [1, 7, 256] {
                let session =
                    CudaModelSession::new(&model, options(3).with_max_rows(rows)).unwrap();
                batch_logits(session, &prompts)
                    .iter()
                    .for_each(|logits| fixture.assert_logits(0, logits));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sessions_keep_the_contract_and_deterministic_ones_to_the_bit_with_fp8_too() {
    // Steps of different shapes may round inputs to different FP8 codes, or not at all.
    for fixture in Fixture::with_states(true).into_iter().map(Fixture::with_bf16_activations) {
        // Near a tie, rounding chooses an expert. Only the fixture's own tokens avoid ties.
        if fixture.checkpoint.spec().layers.iter().any(|it| it.feed_forward.routed().is_some()) {
            continue;
        }
        for backend in backends() {
            let model = fixture.model(&backend);
            check_contract(|it| CudaModelSession::new(&model, it).unwrap(), fixture.tolerance());
        }
    }
    for fixture in Fixture::with_states(true) {
        for backend in backends() {
            let model = fixture.model(&backend);
            let open = |options| CudaModelSession::new(&model, options).unwrap();
            for element in [KvElement::Bf16, KvElement::Fp8] {
                check_contract(
                    |it| open(it.with_deterministic(true).with_kv_element(element)),
                    0.0,
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn published_head_sizes_match_the_reference_dense_and_quantized() {
    let fixture = Fixture::open("qwen3.5");
    let sizes = json!({ "hidden_size": 256, "intermediate_size": 256, "head_dim": 256,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128 });
    let (dense, prompt) = (fixture.resized(sizes), fixture.tokens.repeat(3));
    for checkpoint in [dense.clone(), dense.quantize("affine4-g128".parse().unwrap()).unwrap()] {
        let reference = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
        let reference = ReferenceSession::new(&reference, SessionOptions::new()).unwrap();
        let expected = batch_logits(reference, &[&prompt[..]]).remove(0);
        for (backend, rows) in backends().flat_map(|backend| [(backend.clone(), 1), (backend, 150)])
        {
            let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
            let session = CudaModelSession::new(&model, SessionOptions::new().with_max_rows(rows));
            let error =
                relative_error(&batch_logits(session.unwrap(), &[&prompt[..]])[0], &expected);
            assert!(error <= fixture.tolerance(), "off by {error} in steps of {rows}");
        }
    }
}
