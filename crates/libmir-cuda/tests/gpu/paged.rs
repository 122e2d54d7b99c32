//! The prepared KV cache, batches and attention.

use libmir_cuda::libmir_runtime::kv::{BlockTable, KvElement, KvStorageSpec};
use libmir_cuda::mircuda::bf16;
use libmir_cuda::{AttentionSettings, CudaBackend, PagedKvCache};

use crate::support::{
    PAGE_SIZE, assert_refused, backends, blank, random, read, relative_error, table, upload, widen,
};

/// There is one KV head, and two query heads.
const SIZE: usize = 64;
const LENGTHS: [usize; 2] = [13, 6];
const SCALE: f32 = 0.5;
const TOLERANCE: f32 = 1.0 / 128.0;

fn keys(sequence: usize) -> Vec<bf16> {
    random(sequence as u64, LENGTHS[sequence] * SIZE)
}

fn values(sequence: usize) -> Vec<bf16> {
    random(10 + sequence as u64, LENGTHS[sequence] * SIZE)
}

/// Attention of both heads of one row over a sequence's first `length` tokens.
fn attend(queries: &[bf16], sequence: usize, length: usize) -> Vec<f32> {
    let (keys, values) = (widen(&keys(sequence)), widen(&values(sequence)));
    let attend_head = |query: &[f32]| {
        let score = |key: &[f32]| key.iter().zip(query).map(|(k, q)| k * q).sum::<f32>() * SCALE;
        let weights: Vec<f32> =
            keys.chunks(SIZE).take(length).map(|key| score(key).exp()).collect();
        let element = |index| {
            weights
                .iter()
                .zip(values.chunks(SIZE))
                .map(|(weight, value): (_, &[f32])| weight * value[index])
                .sum::<f32>()
        };
        (0..SIZE)
            .map(|index: usize| element(index) / weights.iter().sum::<f32>())
            .collect::<Vec<_>>()
    };
    widen(queries).chunks(SIZE).flat_map(attend_head).collect()
}

fn filled_cache(backend: &CudaBackend) -> PagedKvCache {
    let spec = KvStorageSpec::new(PAGE_SIZE, 64, KvElement::Bf16, 1, SIZE, SIZE).unwrap();
    let mut cache = backend.prepare_paged_kv(3, spec).unwrap();
    let mut batch = backend.prepare_paged_prefill_batch(spec, 4, 2).unwrap();
    batch.update(&[(13, &table(0, 13)), (6, &table(1, 6))]).unwrap();
    let [keys, values] = [keys, values].map(|part| upload(backend, &[part(0), part(1)].concat()));
    cache.write(&keys, &values, &batch).unwrap();
    assert_eq!((cache.layer(), cache.spec()), (3, spec));
    cache
}

#[test]
#[ignore = "needs a GPU"]
fn one_sequence_attends_from_its_table_and_from_a_copied_page() {
    let (queries, settings) = (random(20, 4 * SIZE), AttentionSettings::new(SCALE));
    let expected =
        [attend(&queries[..2 * SIZE], 1, 5), attend(&queries[2 * SIZE..], 1, 6)].concat();
    for backend in backends() {
        let mut cache = filled_cache(&backend);
        let mut attention = backend.prepare_paged_attention_bf16(&cache, 2, 4).unwrap();
        cache.copy_page(62, 5).unwrap();
        let fork = BlockTable::from_pages(vec![63, 5], 6);
        for (table, first) in [(table(1, 6), 0), (fork, 2 * SIZE)] {
            let (queries, mut output) =
                (upload(&backend, &queries[first..]), blank(&backend, 4 * SIZE - first));
            attention.execute(&queries, &cache, &table, &settings, &mut output).unwrap();
            assert!(relative_error(&read(&backend, &output), &expected[first..]) < TOLERANCE);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_captured_decode_batch_follows_its_updates() {
    let (queries, settings) = (random(20, 4 * SIZE), AttentionSettings::new(SCALE));
    for backend in backends() {
        let cache = filled_cache(&backend);
        let mut attention = backend.prepare_batched_paged_attention_bf16(&cache, 2, 4, 2).unwrap();
        let mut batch = backend.prepare_paged_decode_batch(cache.spec(), 4, 2).unwrap();
        let (rows, mut output) = (upload(&backend, &queries), blank(&backend, 4 * SIZE));
        batch.update(&[&table(0, 1), &table(1, 1)]).unwrap();
        let graph = backend
            .stream()
            .capture(|_| attention.execute(&rows, &cache, &batch, &settings, &mut output))
            .unwrap();

        assert_refused(batch.update(&[&BlockTable::from_pages(vec![0], 5)]), "too short");
        assert_refused(batch.update(&[&BlockTable::from_pages(vec![64], 1)]), "page 64");
        assert_refused(batch.update(&[&table(0, 17)]), "at most 16");
        batch.update(&[&table(1, 6), &table(0, 13)]).unwrap();
        graph.launch(backend.stream()).unwrap();
        let expected =
            [attend(&queries[..2 * SIZE], 1, 6), attend(&queries[2 * SIZE..], 0, 13)].concat();
        assert!(relative_error(&read(&backend, &output), &expected) < TOLERANCE);

        let (one, mut row) = (rows.view(..2 * SIZE).unwrap(), blank(&backend, 2 * SIZE));
        batch.update(&[&table(0, 1)]).unwrap();
        let stream = backend.stream();
        let small =
            stream.capture(|_| attention.execute(&one, &cache, &batch, &settings, &mut row));
        batch.update(&[&table(1, 6), &table(0, 13)]).unwrap();
        small.unwrap().launch(stream).unwrap();
        assert_refused(backend.synchronize(), "a graph's batch with a row count of 2");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_captured_write_replays_with_fewer_sequences() {
    let (keys, values) = (random(30, 4 * SIZE), random(31, 4 * SIZE));
    for backend in backends() {
        let mut cache = filled_cache(&backend);
        let mut batch = backend.prepare_paged_decode_batch(cache.spec(), 1, 4).unwrap();
        let tables = [0, 1, 2, 3].map(|page| BlockTable::from_pages(vec![page], 1));
        batch.update(&tables.each_ref()).unwrap();
        let (key_rows, value_rows) = (upload(&backend, &keys), upload(&backend, &values));
        let graph =
            backend.stream().capture(|_| cache.write(&key_rows, &value_rows, &batch)).unwrap();
        batch.update(&[&tables[0], &tables[1]]).unwrap();
        graph.launch(backend.stream()).unwrap();

        let mut page = blank(&backend, 2 * PAGE_SIZE * SIZE);
        for (row, expected) in
            [&keys[..SIZE], &keys[SIZE..2 * SIZE], &[bf16::ZERO; SIZE]].into_iter().enumerate()
        {
            cache.export_page(row as u32, &mut page).unwrap();
            assert_eq!(read(&backend, &page)[..SIZE], widen(expected));
        }
    }
}
