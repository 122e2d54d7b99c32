use mircuda_ops::{
    Batch, BatchSequence, KvLayout, KvPages, LatentAppendOperands, LatentAttention,
    LatentExpansion, LatentOperands, LatentShape, LatentWeights, Padding, Result, RopeTable,
};

use crate::support::{
    BF16_ROUNDING, Gpu, HostNorm, assert_close, assert_refused, frequencies, gpus, random, rotate,
};

const PAGE_SIZE: usize = 8;
const PAGES: usize = 40;
const LENGTH: usize = PAGES * PAGE_SIZE;

/// One layer, and the projections of a text of which every sequence is a prefix.
struct Layer {
    shape: LatentShape,
    norm: HostNorm,
    keys: Vec<f32>,
    values: Vec<f32>,
    projections: Vec<f32>,
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

impl Layer {
    fn new([heads, latent_size, plain_size, rotary_size, value_size]: [usize; 5]) -> Self {
        let shape = LatentShape { heads, latent_size, plain_size, rotary_size, value_size };
        let matrix =
            |seed, size| random(seed, heads * size * latent_size, (latent_size as f32).powf(-0.5));
        Self {
            shape,
            norm: HostNorm::new(1, latent_size),
            keys: matrix(2, plain_size),
            values: matrix(3, value_size),
            projections: random(4, LENGTH * (heads * shape.key_size() + shape.kept_size()), 1.0),
        }
    }

    fn scale(&self) -> f32 {
        (self.shape.key_size() as f32).powf(-0.5)
    }

    /// The output at every position, from keys and values that are spelled out.
    fn expected(&self) -> Vec<f32> {
        let LatentShape { heads, latent_size, plain_size, rotary_size, value_size } = self.shape;
        let turned = |part: &[f32], position| {
            let mut part = part.to_vec();
            rotate(&mut part, position, &frequencies(rotary_size / 2), 1.0);
            part
        };
        let (mut tokens, mut output) = (Vec::new(), Vec::new());
        for (position, row) in self.projections.chunks(self.projections.len() / LENGTH).enumerate()
        {
            let (queries, kept) = row.split_at(heads * self.shape.key_size());
            let latent = self.norm.apply(&kept[..latent_size]);
            let expand = |rows: &[f32]| {
                Vec::from_iter(rows.chunks(latent_size).map(|row| dot(row, &latent)))
            };
            tokens.push((
                expand(&self.keys),
                turned(&kept[latent_size..], position),
                expand(&self.values),
            ));
            for (head, query) in queries.chunks(self.shape.key_size()).enumerate() {
                let (plain, rest) = (&query[..plain_size], turned(&query[plain_size..], position));
                let scores = tokens
                    .iter()
                    .map(|it| dot(plain, &it.0[head * plain_size..]) + dot(&rest, &it.1));
                let weights: Vec<_> = scores.map(|score| (score * self.scale()).exp()).collect();
                let total: f32 = weights.iter().sum();
                output.extend((head * value_size..(head + 1) * value_size).map(|element| {
                    weights
                        .iter()
                        .zip(&tokens)
                        .map(|(weight, it)| weight * it.2[element])
                        .sum::<f32>()
                        / total
                }));
            }
        }
        output
    }

    fn upload(&self, gpu: &Gpu) -> Run<'_> {
        let (Gpu { stream, pool, compiler }, shape) = (gpu, self.shape);
        let layout =
            KvLayout::new(PAGE_SIZE, 3 * PAGES, 1, shape.half_size(), shape.half_size()).unwrap();
        Run {
            layer: self,
            gpu: gpu.clone(),
            attention: LatentAttention::prepare(compiler, pool, stream, (shape, layout), LENGTH)
                .unwrap(),
            weights: LatentWeights {
                query_norm: None,
                norm: self.norm.upload(gpu),
                expansion: LatentExpansion::new(pool, stream, shape, [&self.keys, &self.values])
                    .unwrap(),
                rope: RopeTable::new(pool, stream, &frequencies(shape.rotary_size / 2), 1.0)
                    .unwrap(),
                scale: self.scale(),
                skipped: 0,
            },
            cache: KvPages::allocate(pool, stream, layout).unwrap(),
            batch: Batch::new(pool, stream, PAGE_SIZE, 3, PAGES, 0).unwrap(),
            pages: (0..3 * PAGES as u32).rev().collect(),
        }
    }
}

struct Run<'a> {
    layer: &'a Layer,
    gpu: Gpu,
    attention: LatentAttention,
    weights: LatentWeights,
    cache: KvPages,
    batch: Batch,
    pages: Vec<u32>,
}

/// The rows of a text that each of three sequences runs: its last so many, of a length.
type Step = [(usize, usize); 3];

fn rows_of(text: &[f32], step: Step) -> Vec<f32> {
    let width = text.len() / LENGTH;
    step.map(|(rows, length)| &text[(length - rows) * width..length * width]).concat()
}

impl Run<'_> {
    fn step(&mut self, step: Step) -> Result<Vec<f32>> {
        let Self { layer, gpu, attention, weights, cache, batch, pages } = self;
        let sequences = step.iter().zip(pages.chunks(PAGES));
        let sequences =
            sequences.map(|(&(rows, length), pages)| BatchSequence { rows, length, pages });
        let (rows, width) =
            (step.iter().map(|it| it.0).sum(), step.iter().fold(0, |most, it| it.0.max(most)));
        let padding = Some(Padding { rows, width }).filter(|_| (2..=16).contains(&width));
        batch.upload_with_tails(&gpu.stream, &Vec::from_iter(sequences), &[], padding)?;
        let sizes = [layer.shape.key_size(), layer.shape.value_size];
        let [mut turned, mut output] =
            sizes.map(|size| gpu.output(batch.rows() * layer.shape.heads * size));
        let (projections, queries) =
            (&gpu.input(&rows_of(&layer.projections, step)), &mut turned.buffer);
        attention.append(
            &gpu.stream,
            &mut LatentAppendOperands { projections, weights, cache, batch, queries },
        )?;
        attention.execute(
            &gpu.stream,
            &mut LatentOperands { queries, weights, cache, batch, output: &mut output.buffer },
        )?;
        gpu.stream.synchronize()?;
        assert!(gpu.read(&turned).iter().all(|query| query.is_finite()));
        Ok(gpu.read(&output))
    }
}

#[test]
#[ignore = "needs a GPU"]
fn short_prompts_long_prompts_and_decode_match_in_any_company() {
    let steps = [
        [(5, 5), (270, 270), (1, 1)],
        [(256, 261), (1, 271), (33, 34)],
        [(1, 262), (1, 272), (1, 35)],
        [(4, 266), (1, 273), (16, 51)],
    ];
    for layer in [[20, 512, 192, 64, 256], [33, 72, 8, 8, 264], [1, 8, 448, 64, 8]].map(Layer::new)
    {
        let expected = layer.expected();
        for gpu in gpus() {
            let mut run = layer.upload(&gpu);
            for step in steps {
                let (actual, width) = (run.step(step).unwrap(), expected.len() / LENGTH);
                assert_close(
                    &actual,
                    &rows_of(&expected, step),
                    width,
                    4.0 * BF16_ROUNDING,
                    (layer.shape, step),
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_page_outside_the_cache_is_a_fault_and_odd_sizes_are_refused() {
    let layer = Layer::new([2, 16, 8, 8, 8]);
    for gpu in gpus() {
        let mut run = layer.upload(&gpu);
        assert_refused(run.step([(200, 200); 3]), "rows is 600");
        run.pages[0] = 4_000_000;
        for rows in [1, 9, 20, 256] {
            assert_refused(run.step([(rows, rows), (1, 1), (1, 1)]), "page 4000000");
        }
    }
    assert_refused(
        LatentAttention::check(LatentShape { latent_size: 520, ..layer.shape }),
        "up to 512",
    );
    assert_refused(LatentAttention::check(LatentShape { rotary_size: 12, ..layer.shape }), "is 12");
}
