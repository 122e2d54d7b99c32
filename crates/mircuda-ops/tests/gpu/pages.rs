use mircuda::bf16;
use mircuda_ops::{
    Attention, AttentionOperands, AttentionSettings, Batch, BatchSequence, Fp8Coding, KvElement,
    KvLayout, KvPages, KvWrite, StagedBuffer,
};

use crate::attention_host::{Shape, fp8_value};
use crate::attention_scene::Scene;
use crate::support::{Gpu, assert_refused, gpus, random};

fn export(gpu: &Gpu, cache: &KvPages, page: u32) -> Vec<f32> {
    let mut exported = gpu.output::<bf16>(cache.layout().page_bytes() / 2);
    cache.export_page(&gpu.stream, page, &mut exported.buffer).unwrap();
    gpu.read(&exported)
}

#[test]
#[ignore = "needs a GPU"]
fn a_written_page_is_exported_by_head_and_can_be_copied() {
    for gpu in gpus() {
        let Gpu { stream, pool, compiler } = &gpu;
        let layout = KvLayout::new(2, 4, 2, 8, 16).unwrap();
        let mut cache = KvPages::allocate(pool, stream, layout).unwrap();
        let mut batch = Batch::new(pool, stream, 2, 1, 1, 0).unwrap();
        batch.upload(stream, &[BatchSequence { rows: 2, length: 2, pages: &[3] }], &[]).unwrap();
        let (keys, values) = (random(1, 32, 1.0), random(2, 64, 1.0));
        let write = KvWrite::compile(compiler, layout).unwrap();
        write.execute(stream, &gpu.input(&keys), &gpu.input(&values), &batch, &mut cache).unwrap();
        cache.copy_page(stream, 3, 1).unwrap();

        let by_head = |rows: &[f32]| {
            [0, 2, 1, 3].map(|slot| rows.chunks(rows.len() / 4).nth(slot).unwrap()).concat()
        };
        assert_eq!(export(&gpu, &cache, 1), [by_head(&keys), by_head(&values)].concat());
        assert_eq!(export(&gpu, &cache, 2), [0.0; 96]);
        assert_refused(cache.copy_page(stream, 4, 0), "the page is 4");
        assert_refused(cache.import_page(stream, 0, &gpu.upload(&[0_u8; 96])), "one of 192");
    }
}

/// The nearest finite E4M3 value, and of two the one with an even code.
fn nearest_fp8(value: f32) -> f32 {
    let distance = |code: &u8| (fp8_value(code) - value.abs().min(448.0)).abs();
    let code =
        (0..127).min_by(|a, b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
    fp8_value(&code.unwrap()).copysign(value)
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_pages_round_every_value_to_nearest_and_give_it_back_exactly() {
    let values = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32());
    let values: Vec<f32> = values.filter(|value| !value.is_nan()).cycle().take(1 << 16).collect();
    let expected: Vec<f32> = values.iter().copied().map(nearest_fp8).collect();
    for gpu in gpus() {
        let Gpu { stream, pool, compiler } = &gpu;
        let layout =
            KvLayout::new(1, 2, 512, 128, 128).unwrap().with_element(KvElement::Fp8).unwrap();
        let mut cache = KvPages::allocate(pool, stream, layout).unwrap();
        let mut batch = Batch::new(pool, stream, 1, 1, 1, 0).unwrap();
        batch.upload(stream, &[BatchSequence { rows: 1, length: 1, pages: &[0] }], &[]).unwrap();
        let (rows, write) = (gpu.input(&values), KvWrite::compile(compiler, layout).unwrap());
        write.execute(stream, &rows, &rows, &batch, &mut cache).unwrap();
        assert_refused(stream.synchronize(), "a key or value for unscaled FP8 at position 0");
        let mut cache = cache.with_coding(Fp8Coding::new().with_scales(1.0, 1.0)).unwrap();
        write.execute(stream, &rows, &rows, &batch, &mut cache).unwrap();

        let mut page = gpu.upload(&vec![0_u8; 2 << 16]);
        cache.export_page(stream, 0, &mut page).unwrap();
        let stored: Vec<f32> = stream.read(&page).unwrap().iter().map(fp8_value).collect();
        assert!(stored == expected.repeat(2));

        // Attention over one token gives its value.
        cache.import_page(stream, 1, &page).unwrap();
        batch.upload(stream, &[BatchSequence { rows: 1, length: 1, pages: &[1] }], &[]).unwrap();
        for is_deterministic in [false, true] {
            let attention = Attention::prepare(compiler, pool, stream, layout, 512).unwrap();
            let mut output = gpu.output(1 << 16);
            let mut operands = AttentionOperands {
                queries: &gpu.input(&vec![0.0; 1 << 16]),
                cache: &cache,
                batch: &batch,
                settings: &AttentionSettings::new(1.0),
                output: &mut output.buffer,
            };
            attention.with_deterministic(is_deterministic).execute(stream, &mut operands).unwrap();
            assert!(gpu.read(&output) == expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_page_out_of_range_is_a_fault_and_the_stream_goes_on() {
    for (gpu, rows) in gpus().flat_map(|gpu| [1, 20].map(move |rows| (gpu.clone(), rows))) {
        let mut scene = Scene::new(&gpu, Shape::new(1, 2, 64), &[(rows, 20)], 1);
        let page = std::mem::replace(&mut scene.tables[0][1], 777);
        scene.write(|sequence| sequence.length);
        assert_refused(gpu.stream.synchronize(), "777");
        assert!(export(&gpu, &scene.cache, 0).iter().all(|&value| value == 0.0));
        scene.attend(&scene.sequences());
        assert_refused(gpu.stream.synchronize(), "777");

        scene.tables[0][1] = page;
        scene.check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_geometry_is_named() {
    let Gpu { stream, pool, compiler } = &gpus().next().unwrap();
    assert_refused(KvLayout::new(12, 4, 1, 64, 64), "power of two");
    assert_refused(KvLayout::new(16, 4, 1, 520, 64), "head size is 520");
    assert_refused(KvLayout::new(16, usize::MAX, 1, 64, 64), "KV pool");
    let narrow = KvLayout::new(16, 4, 1, 64, 72).unwrap().with_element(KvElement::Fp8);
    assert_refused(narrow, "a multiple of 16");
    let layout = KvLayout::new(16, 4, 2, 64, 64).unwrap();
    assert_refused(
        Attention::prepare(compiler, pool, stream, layout, 5),
        "multiple of the 2 KV heads",
    );

    let mut batch = Batch::new(pool, stream, 16, 1, 2, 0).unwrap();
    let mut upload =
        |rows, length, pages| batch.upload(stream, &[BatchSequence { rows, length, pages }], &[]);
    assert_refused(upload(1, 17, &[0]), "at least 2, for 17 tokens");
    assert_refused(upload(1, 33, &[0, 1, 2]), "at most 32");
    assert_refused(upload(3, 2, &[0]), "new tokens");
    upload(3, 3, &[0]).unwrap();
    let room = &mut StagedBuffer::new(pool, stream, 3).unwrap();
    assert_refused(batch.set_ends(stream, &[3, 2, 3], room), "at least the 3 of the row before");
}
