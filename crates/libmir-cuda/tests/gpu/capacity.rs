//! What a session takes of the device's memory.

use libmir_cuda::libmir_runtime::backend::{NO_TOKEN, SamplingLogits};
use libmir_cuda::libmir_runtime::kv::BlockTable;
use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
use libmir_cuda::{CudaModel, CudaModelSession};
use serde_json::json;

use crate::support::{Fixture, assert_refused, backends, options};

#[test]
#[ignore = "needs a GPU"]
fn pages_are_counted_over_all_layers_and_fit_the_device() {
    let fixture = Fixture::open("gemma4");
    for backend in backends() {
        let (model, options) = (fixture.model(&backend), options(3));
        let page_bytes = model.page_bytes(&options).unwrap();
        let session = CudaModelSession::new(&model, options).unwrap();
        assert_eq!(session.kv_bytes(), page_bytes * options.page_count);

        let fitting = model.fitting_pages(&options).unwrap();
        assert!((1..backend.context().device().total_memory / page_bytes).contains(&fitting));
        assert_refused(
            model.fitting_pages(&options.with_max_sequences(1 << 30)),
            "out of device memory",
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_prompt_of_128k_tokens_needs_no_more_scratch_than_a_short_one() {
    const LONG: usize = 128 * 1024;
    let checkpoint = Fixture::open("llama").resized(json!({ "max_position_embeddings": LONG }));
    for backend in backends() {
        let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
        let [short, long] = [4096, LONG].map(|length| {
            let options = SessionOptions::new().with_capacity(1, length);
            let mut session = CudaModelSession::new(&model, options).unwrap();
            let table = BlockTable::from_pages((0..options.page_count as u32).collect(), length);
            let tokens: Vec<_> = (0..length as u32).map(|position| position % 97).collect();
            session.prefill(Uuid::new_v4(), &tokens, &table, SamplingLogits::None).unwrap();
            assert_ne!(backend.stream().read(session.sampled()).unwrap(), [NO_TOKEN]);
            backend.pool().used_bytes() - session.kv_bytes()
        });
        // Only the page tables grow: two, of four bytes a page.
        assert_eq!(long - short, (LONG - 4096) / 16 * 2 * 4);
    }
}
