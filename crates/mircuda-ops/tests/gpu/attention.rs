use mircuda::bf16;
use mircuda_ops::{
    Attention, AttentionOperands, AttentionSettings, Batch, BatchSequence, FusedAttentionOperands,
    HeadTransform, KvLayout, KvPages, KvWrite, RopeTable,
};

use crate::attention_host::{AMPLITUDE, Sequence, Shape, VALUE_EPSILON};
use crate::support::{BF16_ROUNDING, Gpu, Guarded, assert_close, gpus};

/// The weights and the output are each rounded to BF16.
const TOLERANCE: f32 = 2.0 * BF16_ROUNDING;

/// Sequences in shuffled pages of a cache whose unused slots hold NaN.
pub struct Scene<'a> {
    gpu: &'a Gpu,
    shape: Shape,
    sequences: Vec<Sequence>,
    pub tables: Vec<Vec<u32>>,
    pub cache: KvPages,
    batch: Batch,
    attention: Attention,
    settings: AttentionSettings,
}

impl<'a> Scene<'a> {
    /// Each step is a sequence's new tokens and its length. The first `unused_pages` stay unused.
    pub fn new(gpu: &'a Gpu, shape: Shape, steps: &[(usize, usize)], unused_pages: usize) -> Self {
        let Gpu { stream, pool, compiler } = gpu;
        let counts: Vec<_> =
            steps.iter().map(|&(_, length)| length.div_ceil(shape.page_size)).collect();
        let used = counts.iter().sum::<usize>();
        let layout = KvLayout::new(
            shape.page_size,
            unused_pages + used,
            shape.kv_heads,
            shape.key_size,
            shape.value_size,
        )
        .unwrap();
        let mut cache = KvPages::allocate(pool, stream, layout).unwrap();
        let mut pages: Vec<u32> = (unused_pages as u32..).take(used).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        let dirt = gpu.output(layout.page_len()).buffer;
        pages.iter().for_each(|&page| cache.import_page(stream, page, &dirt).unwrap());

        let mut settings = AttentionSettings::new(shape.scale());
        settings.window = shape.window;
        settings.sinks = shape.sinks().map(|sinks| gpu.guarded(&sinks).buffer);
        Self {
            gpu,
            shape,
            sequences: steps
                .iter()
                .zip(10..)
                .map(|(&(rows, length), seed)| shape.sequence(seed, rows, length))
                .collect(),
            tables: counts.iter().map(|&count| pages.drain(..count).collect()).collect(),
            cache,
            batch: Batch::new(pool, stream, shape.page_size, steps.len(), used, 0).unwrap(),
            attention: Attention::prepare(compiler, pool, stream, layout, shape.query_heads())
                .unwrap(),
            settings,
        }
    }

    /// Writes the first `count(sequence)` keys and values of each sequence.
    pub fn write(&mut self, count: fn(&Sequence) -> usize) {
        let (Gpu { stream, compiler, .. }, Shape { kv_heads, key_size, value_size, .. }) =
            (self.gpu, self.shape);
        let write = KvWrite::compile(compiler, self.cache.layout()).unwrap();
        for (sequence, pages) in
            self.sequences.iter().zip(&self.tables).filter(|(sequence, _)| count(sequence) > 0)
        {
            let rows = count(sequence);
            self.batch.upload(stream, &[BatchSequence { rows, length: rows, pages }], &[]).unwrap();
            let keys = self.gpu.input(&sequence.keys[..rows * kv_heads * key_size]);
            let values = self.gpu.input(&sequence.values[..rows * kv_heads * value_size]);
            write.execute(stream, &keys, &values, &self.batch, &mut self.cache).unwrap();
        }
    }

    fn upload_step(&mut self) {
        let sequences = self.sequences.iter().zip(&self.tables);
        let sequences: Vec<_> = sequences
            .map(|(&Sequence { rows, length, .. }, pages)| BatchSequence { rows, length, pages })
            .collect();
        self.batch.upload(&self.gpu.stream, &sequences, &[]).unwrap();
    }

    fn output_len(&self) -> usize {
        self.batch.rows() * self.shape.query_heads() * self.shape.value_size
    }

    /// Enqueues attention over the cache as it is.
    pub fn attend(&mut self, sequences: &[Sequence]) -> Guarded<bf16> {
        self.upload_step();
        let mut queries: Vec<f32> =
            sequences.iter().flat_map(|sequence| sequence.queries.clone()).collect();
        queries
            .resize(self.batch.rows() * self.shape.query_heads() * self.shape.key_size, f32::NAN);
        let mut output = self.gpu.output(self.output_len());
        let (queries, cache, batch, settings) =
            (&self.gpu.input(&queries), &self.cache, &self.batch, &self.settings);
        let mut operands =
            AttentionOperands { queries, cache, batch, settings, output: &mut output.buffer };
        self.attention.execute(&self.gpu.stream, &mut operands).unwrap();
        output
    }

    pub fn sequences(&self) -> Vec<Sequence> {
        self.sequences.clone()
    }

    fn attend_fused(&mut self) -> Vec<f32> {
        self.upload_step();
        let (gpu, shape) = (self.gpu, self.shape);
        let widths = [
            shape.query_heads() * shape.key_size,
            shape.kv_heads * shape.key_size,
            shape.kv_heads * shape.value_size,
        ];
        let mut projections: Vec<f32> = Vec::new();
        for Sequence { rows, queries, keys, values, .. } in &self.sequences {
            for row in 0..*rows {
                for (part, width) in [queries, keys, values].into_iter().zip(widths) {
                    projections.extend(&part[part.len() - (rows - row) * width..][..width]);
                }
            }
        }
        projections.resize(self.batch.rows() * widths.iter().sum::<usize>(), f32::NAN);

        let mut transform = HeadTransform::default();
        [transform.query_norm, transform.key_norm] =
            shape.norms().map(|norm| Some(norm.upload(gpu)));
        transform.value_norm_epsilon = Some(VALUE_EPSILON);
        transform.rope =
            Some(RopeTable::new(&gpu.pool, &gpu.stream, &shape.frequencies(), AMPLITUDE).unwrap());
        let mut output = gpu.output(self.output_len());
        let mut operands = FusedAttentionOperands {
            projections: &mut gpu.input(&projections),
            transform: &transform,
            cache: &mut self.cache,
            batch: &self.batch,
            settings: &self.settings,
            output: &mut output.buffer,
        };
        self.attention.execute_fused(&gpu.stream, &mut operands).unwrap();
        gpu.read(&output)
    }

    /// Checks the fused operation, and then the plain one on the cache that it left.
    pub fn check(&mut self) {
        let shape = self.shape;
        let transformed: Vec<_> =
            self.sequences.iter().map(|sequence| shape.transform(sequence)).collect();
        let expected: Vec<f32> =
            transformed.iter().flat_map(|sequence| shape.attend(sequence)).collect();
        self.write(|sequence| sequence.length - sequence.rows);
        for (name, actual) in
            [("fused", self.attend_fused()), ("plain", self.gpu.read(&self.attend(&transformed)))]
        {
            let (rows, padding) = actual.split_at(expected.len());
            assert_close(rows, &expected, shape.value_size, TOLERANCE, (name, shape));
            assert!(
                padding.iter().all(|value| value.is_nan()),
                "padding rows should not be written"
            );
        }
    }
}

fn check(shapes: &[Shape], steps: &[(usize, usize)]) {
    for gpu in gpus() {
        shapes.iter().for_each(|&shape| Scene::new(&gpu, shape, steps, 1).check());
    }
}

fn shapes() -> Vec<Shape> {
    let plain =
        [(2, 4, 128), (3, 1, 64), (1, 5, 80), (2, 6, 96), (1, 7, 256), (1, 16, 512), (1, 11, 16)];
    let mut shapes =
        plain.map(|(kv_heads, group, size)| Shape::new(kv_heads, group, size)).to_vec();
    shapes.extend([
        Shape { window: Some(8), page_size: 4, ..Shape::new(2, 2, 64) },
        Shape { window: Some(100), has_sinks: true, page_size: 1, ..Shape::new(1, 8, 128) },
        Shape { has_sinks: true, page_size: 256, value_size: 128, ..Shape::new(2, 3, 192) },
        Shape { value_size: 264, ..Shape::new(1, 2, 64) },
    ]);
    shapes
}

#[test]
#[ignore = "needs a GPU"]
fn decode_matches_at_every_shape() {
    check(&shapes(), &[(1, 1), (1, 13), (1, 16), (1, 17), (1, 400)]);
}

#[test]
#[ignore = "needs a GPU"]
fn ragged_prefill_matches_at_every_shape() {
    check(&shapes(), &[(13, 13), (1, 70), (150, 150), (33, 260), (1, 1)]);
}

#[test]
#[ignore = "needs a GPU"]
fn long_contexts_split_and_merge() {
    let windowed = Shape { window: Some(700), has_sinks: true, ..Shape::new(1, 12, 64) };
    check(
        &[Shape::new(2, 4, 128), Shape::new(1, 2, 512), windowed],
        &[(1, 513), (1, 5000), (1, 30)],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn unused_slots_of_a_page_may_hold_nan() {
    let shape = Shape { page_size: 4, ..Shape::new(2, 2, 64) };
    check(&[shape], &[(1, 13)]);
    check(&[shape], &[(13, 13)]);
}

#[test]
#[ignore = "needs a GPU"]
fn padding_rows_of_nan_touch_no_output_and_no_page() {
    check(
        &[Shape::new(2, 4, 64)],
        &[(1, 5), (1, 40), (1, 16), (1, 2), (1, 33), (0, 0), (0, 0), (0, 0)],
    );
}
