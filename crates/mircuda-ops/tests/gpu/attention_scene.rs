//! A cache, a batch and attention on the device, beside the host's copy of their sequences.

use std::ops::Range;

use mircuda::bf16;
use mircuda_ops::{
    Attention, AttentionOperands, AttentionSettings, Batch, BatchSequence, FusedAttentionOperands,
    HeadTransform, KvElement, KvLayout, KvPages, KvWrite, Padding, RopeTable,
};

use crate::attention_host::{AMPLITUDE, Sequence, Shape, VALUE_EPSILON, fp8_value};
use crate::support::{BF16_ROUNDING, Gpu, Guarded, assert_close};

/// The weights and the output are each rounded to BF16.
const TOLERANCE: f32 = 2.0 * BF16_ROUNDING;
/// Half a unit in the last place of an E4M3 value, relative to it, at worst.
const FP8_ROUNDING: f32 = 1.0 / 16.0;

/// A sequence's index, and its positions in a step.
pub type Chunk = (usize, Range<usize>);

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
    pub padding: Option<Padding>,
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
        );
        let layout = layout.unwrap().with_element(shape.element).unwrap();
        let mut cache = KvPages::allocate(pool, stream, layout).unwrap();
        let mut pages: Vec<u32> = (unused_pages as u32..).take(used).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        let dirt = gpu.upload(&vec![u8::MAX; layout.page_bytes()]);
        pages.iter().for_each(|&page| cache.import_page(stream, page, &dirt).unwrap());

        let mut settings = AttentionSettings::new(shape.scale());
        (settings.window, settings.skipped, settings.sight) =
            (shape.window, shape.skipped, shape.sight);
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
            padding: None,
        }
    }

    pub fn deterministic(self) -> Self {
        Self { attention: self.attention.with_deterministic(true), ..self }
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

    /// The new tokens of every sequence.
    fn whole_step(&self) -> Vec<Chunk> {
        let new = |&Sequence { rows, length, .. }| length - rows..length;
        self.sequences.iter().map(new).enumerate().collect()
    }

    fn upload(&mut self, step: &[Chunk]) {
        let describe = |(index, positions): &Chunk| BatchSequence {
            rows: positions.len(),
            length: positions.end,
            pages: &self.tables[*index],
        };
        let sequences: Vec<_> = step.iter().map(describe).collect();
        self.batch.upload_with_tails(&self.gpu.stream, &sequences, &[], self.padding).unwrap();
    }

    fn output_len(&self) -> usize {
        self.batch.rows() * self.shape.query_heads() * self.shape.value_size
    }

    /// Enqueues attention over the cache as it is.
    pub fn attend(&mut self, sequences: &[Sequence]) -> Guarded<bf16> {
        self.upload(&self.whole_step());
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

    pub fn attend_fused(&mut self, step: &[Chunk]) -> Vec<f32> {
        self.upload(step);
        let (gpu, shape) = (self.gpu, self.shape);
        let widths = [
            shape.query_heads() * shape.key_size,
            shape.kv_heads * shape.key_size,
            shape.kv_heads * shape.value_size,
        ];
        let mut projections: Vec<f32> = Vec::new();
        for (index, positions) in step {
            let Sequence { length, queries, keys, values, .. } = &self.sequences[*index];
            for position in positions.clone() {
                for (part, width) in [queries, keys, values].into_iter().zip(widths) {
                    projections.extend(&part[part.len() - (length - position) * width..][..width]);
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

    /// Replaces a sequence's keys and values with the FP8 ones in its pages, which must be near.
    /// The host cannot round them itself, since a last bit of the rotation may decide.
    fn adopt_rounding(&self, sequence: &mut Sequence, pages: &[u32]) {
        let Shape { kv_heads, key_size, value_size, page_size, .. } = self.shape;
        let mut exported = self.gpu.upload(&vec![0_u8; self.cache.layout().page_bytes()]);
        let mut stored = [Vec::new(), Vec::new()];
        for &page in pages {
            self.cache.export_page(&self.gpu.stream, page, &mut exported).unwrap();
            let codes = self.gpu.stream.read(&exported).unwrap();
            let (keys, values) = codes.split_at(kv_heads * page_size * key_size);
            let halves = [(keys, key_size), (values, value_size)];
            for (stored, (codes, size)) in stored.iter_mut().zip(halves) {
                let slots =
                    (0..page_size * kv_heads).map(|i| i % kv_heads * page_size + i / kv_heads);
                stored.extend(slots.flat_map(|slot| &codes[slot * size..][..size]).map(fp8_value));
            }
        }
        for (mut stored, exact) in
            stored.into_iter().zip([&mut sequence.keys, &mut sequence.values])
        {
            stored.truncate(exact.len());
            assert_close(&stored, exact, key_size, FP8_ROUNDING, ("stored", self.shape));
            *exact = stored;
        }
    }

    /// Checks the fused operation, and then the plain one on the cache that it left.
    pub fn check(&mut self) {
        let shape = self.shape;
        self.write(|sequence| sequence.length - sequence.rows);
        let fused = self.attend_fused(&self.whole_step());
        let mut transformed: Vec<_> =
            self.sequences.iter().map(|sequence| shape.transform(sequence)).collect();
        if shape.element == KvElement::Fp8 {
            let sequences = transformed.iter_mut().zip(&self.tables);
            let sequences = sequences.filter(|(sequence, _)| sequence.length > 0);
            sequences.for_each(|(sequence, pages)| self.adopt_rounding(sequence, pages));
        }
        let expected: Vec<f32> =
            transformed.iter().flat_map(|sequence| shape.attend(sequence)).collect();
        for (name, actual) in
            [("fused", fused), ("plain", self.gpu.read(&self.attend(&transformed)))]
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
