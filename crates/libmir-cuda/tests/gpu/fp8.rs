//! Sessions whose KV pages are FP8.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::libmir_runtime::kv::KvElement;
use libmir_cuda::mircuda::bf16;
use libmir_cuda::{AttentionSettings, CudaModel, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession};
use serde_json::json;

use crate::support::{
    Fixture, backends, blank, options, random, read, relative_error, table, upload,
};

fn logits(session: &mut impl Executor, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let (mut logits, mut length) = (Vec::new(), 0);
    for tokens in tokens.chunks(chunk) {
        length += tokens.len();
        let (input, table) = (Input::Tokens(tokens), table(0, length));
        let sequences = [SequenceStep::new(Uuid::nil(), input, &table, SamplingLogits::Full)];
        let step = Step::new(&sequences).with_readback(Readback::Logits(Positions::All));
        session.enqueue(&step).unwrap();
        logits.extend(session.read().unwrap().values);
    }
    logits
}

/// Last bits decide how a value rounds, so the two back ends agree only on the size of the error.
#[test]
#[ignore = "needs a GPU"]
fn fp8_pages_take_half_the_memory_and_cost_what_they_do_on_the_reference() {
    let narrow = options(1).with_kv_element(KvElement::Fp8);
    for fixture in ["llama", "gemma3", "olmo2", "glm4"].map(Fixture::open) {
        let model = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
        let [exact, rounded] = [options(1), narrow].map(|options| {
            logits(&mut ReferenceSession::new(&model, options).unwrap(), &fixture.tokens, 1)
        });
        let tolerance = relative_error(&rounded, &exact) + fixture.tolerance();
        for backend in backends() {
            let mut session = fixture.session(&backend, narrow);
            let mut wide = fixture.session(&backend, options(1));
            for (cache, wide) in session.caches_mut().iter().zip(wide.caches_mut()) {
                assert_eq!(
                    2 * cache.pages().layout().page_bytes(),
                    wide.pages().layout().page_bytes()
                );
            }
            for chunk in [1, 7] {
                let error = relative_error(&logits(&mut session, &fixture.tokens, chunk), &exact);
                assert!(error <= tolerance, "off by {error} in chunks of {chunk}");
            }
        }
    }
}

/// A query and a key that were spread differently would give logits that have nothing in common.
#[test]
#[ignore = "needs a GPU"]
fn spread_keys_meet_their_queries_in_every_kernel() {
    let narrow = options(1).with_kv_element(KvElement::Fp8);
    let fixture = Fixture::open("llama");
    for (head_size, rotating) in [(64, 1.0), (128, 0.5), (128, 0.03125), (256, 1.0), (512, 1.0)] {
        let rope =
            json!({ "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": rotating });
        let checkpoint = fixture.resized(json!({ "head_dim": head_size, "rope_parameters": rope }));
        let model = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
        let [exact, rounded] = [options(1), narrow].map(|options| {
            logits(&mut ReferenceSession::new(&model, options).unwrap(), &fixture.tokens, 1)
        });
        let tolerance = relative_error(&rounded, &exact) + fixture.tolerance();
        for backend in backends() {
            let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
            let mut session = CudaModelSession::new(&model, narrow).unwrap();
            for chunk in [1, 7] {
                let error = relative_error(&logits(&mut session, &fixture.tokens, chunk), &exact);
                assert!(
                    error <= tolerance,
                    "heads of {head_size} are off by {error} in chunks of {chunk}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn keys_and_values_of_any_size_lose_as_little() {
    let (fixture, folder) = (Fixture::open("llama"), tempfile::tempdir().unwrap());
    let narrow = options(1).with_kv_element(KvElement::Fp8);
    for large in [4096.0, 1.0 / 4096.0] {
        let scaled = Fixture::open("llama").edited(folder.path(), |name, bytes| {
            let factor = match name.rsplit('.').nth(1) {
                Some("k_proj" | "v_proj") => large,
                Some("q_proj" | "o_proj") => 1.0 / large,
                _ => 1.0,
            };
            for value in bytes.as_chunks_mut().0 {
                *value = (bf16::from_le_bytes(*value) * bf16::from_f32(factor)).to_le_bytes();
            }
        });
        for (backend, chunk) in backends().flat_map(|backend| [(backend.clone(), 1), (backend, 7)])
        {
            let [actual, expected] = [&scaled, &fixture]
                .map(|it| logits(&mut it.session(&backend, narrow), &fixture.tokens, chunk));
            assert!(actual == expected, "{large} in chunks of {chunk}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_single_operations_read_and_write_a_sessions_pages() {
    let (fixture, settings) = (Fixture::open("llama"), AttentionSettings::new(0.25));
    for (size, rotating) in [(16, 1.0), (64, 1.0), (128, 0.5)] {
        let rope =
            json!({ "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": rotating });
        let checkpoint = fixture.resized(json!({ "head_dim": size, "rope_parameters": rope }));
        for (backend, rows) in backends().flat_map(|backend| [(backend.clone(), 1), (backend, 9)]) {
            let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
            let [exact, rounded] = [KvElement::Bf16, KvElement::Fp8].map(|element| {
                let options = options(1).with_kv_element(element);
                let mut session = CudaModelSession::new(&model, options).unwrap();
                logits(&mut session, &fixture.tokens[..12], 12);
                let (cache, table) = (&mut session.caches_mut()[0], table(0, 12 + rows));
                let mut batch = backend.prepare_paged_prefill_batch(cache.spec(), 8, 1).unwrap();
                batch.update(&[(rows, &table)]).unwrap();
                let [keys, values, queries] = [(1, 2), (2, 2), (3, 4)]
                    .map(|(seed, heads)| upload(&backend, &random(seed, rows * heads * size)));
                cache.write(&keys, &values, &batch).unwrap();
                let mut attention = backend.prepare_paged_attention_bf16(cache, 4, 8).unwrap();
                let mut output = blank(&backend, queries.len());
                attention.execute(&queries, cache, &table, &settings, &mut output).unwrap();
                read(&backend, &output)
            });
            let error = relative_error(&rounded, &exact);
            assert!(error < 0.125, "{rows} rows with heads of {size} are off by {error}");
        }
    }
}
