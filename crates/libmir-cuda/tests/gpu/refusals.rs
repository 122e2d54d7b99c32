//! Bad input names its cause, and leaves the library usable.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::SamplingLogits;
use libmir_cuda::libmir_runtime::kv::BlockTable;
use libmir_cuda::{CudaModel, CudaModelSession, Error, mircuda};
use serde_json::json;

use crate::support::{Fixture, assert_refused, backend, options, read, table};

#[test]
#[ignore = "needs a GPU"]
fn bad_steps_are_refused_and_change_nothing() {
    let (fixture, backend, id) = (Fixture::open("llama"), backend(), Uuid::new_v4());
    let mut session = fixture.session(&backend, options(1).with_max_context(40).with_max_rows(4));
    session.prefill(id, &fixture.tokens[..8], &table(0, 8), SamplingLogits::None).unwrap();

    let unknown = fixture.vocabulary() as u32;
    assert_refused(session.decode(id, unknown, &table(0, 9)), "outside the vocabulary");
    assert_refused(session.decode(id, 1, &table(0, 41)), "context of 40");
    assert_refused(session.decode(id, 1, &table(0, 0)), "must include");
    assert_refused(session.decode(id, 1, &BlockTable::from_pages(vec![31, 30], 9)), "too short");
    assert_refused(session.decode(id, 1, &BlockTable::from_pages(vec![31, 30, 32], 9)), "page 32");
    assert_refused(session.sample(SamplingLogits::TopK { k: 257 }), "257");
    let mut prefill = |tokens: &[u32]| {
        session.prefill(id, tokens, &table(0, tokens.len()), SamplingLogits::None).map(drop)
    };
    assert_refused(prefill(&[]), "no tokens");
    assert_refused(prefill(&[1; 41]), "context of 40");
    assert_refused(prefill(&[1, 1, 1, 1, 1, unknown]), "outside the vocabulary");

    fixture.assert_logits(
        8,
        &read(&backend, session.decode(id, fixture.tokens[8], &table(0, 9)).unwrap()),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_memory_is_refused_with_the_bytes_needed() {
    let (fixture, backend) = (Fixture::open("llama"), backend());
    let needed = |error| match error {
        Error::Cuda(mircuda::Error::OutOfMemory { needed, .. }) => needed as u64,
        error => panic!("{error}"),
    };
    let huge = fixture.resized(
        json!({ "hidden_size": 65_536, "intermediate_size": 1 << 20, "num_hidden_layers": 8 }),
    );
    let error =
        CudaModel::load(&backend, &huge, |_, _| panic!("nothing should be copied")).unwrap_err();
    assert!(needed(error) >= huge.spec().parameter_count() * 2);

    let deep = fixture.resized(json!({ "num_hidden_layers": 16 }));
    let deep = CudaModel::load(&backend, &deep, |_, _| {}).unwrap();
    let error = CudaModelSession::new(&deep, options(1).with_page_count(1 << 27)).unwrap_err();
    assert!(needed(error) > 1 << 40);

    let model = fixture.model(&backend);
    let mut session = CudaModelSession::new(&model, options(1)).unwrap();
    fixture.assert_logits(
        0,
        &read(&backend, session.decode(Uuid::new_v4(), fixture.tokens[0], &table(0, 1)).unwrap()),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn loading_makes_no_second_copy_and_reports_its_progress() {
    let backend = backend();
    let sizes = json!({ "hidden_size": 2048, "intermediate_size": 16_384, "num_hidden_layers": 2 });
    let (checkpoint, mut reports) = (Fixture::open("llama").resized(sizes), Vec::new());
    CudaModel::load(&backend, &checkpoint, |done, total| reports.push((done, total))).unwrap();
    let parameters = checkpoint.spec().parameter_count();
    assert!(reports.is_sorted() && reports.last() == Some(&(parameters, parameters)));
    assert!((backend.pool().peak_bytes() as u64) < parameters * 2 + (20 << 20));
}
