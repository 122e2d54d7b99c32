use std::ops::Range;

use mircuda_ops::{
    Batch, BatchReach, BatchSequence, DeltaOperands, DeltaRule, DeltaShape, DeltaWeights, Result,
    SigmoidGate, StatePages,
};

use crate::support::{BF16_ROUNDING, Gpu, HostNorm, assert_close, assert_refused, gpus, random};

const LENGTHS: [usize; 3] = [200, 70, 5];
/// The columns of the batch that belong to some other layer.
const FOREIGN_COLUMNS: usize = 2;

fn shape([key_heads, value_heads, key_size, value_size]: [usize; 4]) -> DeltaShape {
    DeltaShape { key_heads, value_heads, key_size, value_size }
}

fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

struct Host {
    shape: DeltaShape,
    taps: Vec<f32>,
    /// From heads that forget nothing in 200 tokens to heads that forget all in one.
    log_rates: Vec<f32>,
    step_biases: Vec<f32>,
    norm: HostNorm,
    sequences: [Vec<f32>; 3],
}

impl Host {
    fn new(shape: DeltaShape) -> Self {
        let stride = shape.channels() + shape.value_width() + 2 * shape.value_heads;
        Self {
            shape,
            taps: random(1, 4 * shape.channels(), 0.5),
            log_rates: [-7.0, -3.0, 3.0, 0.0].into_iter().cycle().take(shape.value_heads).collect(),
            step_biases: random(2, shape.value_heads, 1.0),
            norm: HostNorm::new(3, shape.value_size),
            sequences: LENGTHS.map(|length| random(length as u64, length * stride, 2.0)),
        }
    }

    fn stride(&self) -> usize {
        self.sequences[0].len() / LENGTHS[0]
    }

    fn expected(&self, sequence: usize) -> Vec<f32> {
        let DeltaShape { key_heads, value_heads, key_size, value_size } = self.shape;
        let rows: Vec<_> = self.sequences[sequence].chunks(self.stride()).collect();
        let (mut states, mut outputs) =
            (vec![0.0; value_heads * value_size * key_size], Vec::new());
        for (token, row) in rows.iter().enumerate() {
            let convolved = |channel: usize| {
                let tap =
                    |back: usize| self.taps[4 * channel + 3 - back] * rows[token - back][channel];
                let sum: f32 = (0..=token.min(3)).map(tap).sum();
                sum * sigmoid(sum)
            };
            let (gates, decisions) =
                row[self.shape.channels()..].split_at(value_heads * value_size);
            for (head, state) in states.chunks_mut(value_size * key_size).enumerate() {
                let [query, key] = [0, key_heads].map(|part| {
                    let start = (part + head / (value_heads / key_heads)) * key_size;
                    let vector: Vec<_> = (start..start + key_size).map(convolved).collect();
                    let length = (dot(&vector, &vector) + 1e-6).sqrt();
                    vector.into_iter().map(|element| element / length).collect::<Vec<_>>()
                });
                let step = (decisions[value_heads + head] + self.step_biases[head]).exp().ln_1p();
                let kept = (-self.log_rates[head].exp() * step).exp();
                let output =
                    state.chunks_mut(key_size).zip(head * value_size..).map(|(row, at)| {
                        let value = convolved(2 * key_heads * key_size + at);
                        let update = sigmoid(decisions[head]) * (value - kept * dot(row, &key));
                        row.iter_mut()
                            .zip(&key)
                            .for_each(|(it, key)| *it = kept * *it + update * key);
                        dot(row, &query) / (key_size as f32).sqrt()
                    });
                let normed = self.norm.apply(&output.collect::<Vec<_>>());
                let gated = normed.iter().zip(&gates[head * value_size..]);
                outputs.extend(gated.map(|(value, &gate)| value * gate * sigmoid(gate)));
            }
        }
        outputs
    }
}

/// States in shuffled pages that hold NaN at first.
struct Layer<'a> {
    gpu: &'a Gpu,
    host: &'a Host,
    rule: DeltaRule,
    weights: DeltaWeights,
    states: StatePages,
    batch: Batch,
    tables: Vec<Vec<u32>>,
}

impl<'a> Layer<'a> {
    fn new(gpu: &'a Gpu, host: &'a Host, half_bytes: usize, is_deterministic: bool) -> Self {
        let columns = FOREIGN_COLUMNS + host.shape.state_pages(half_bytes);
        let mut pages: Vec<_> = (0..3 * columns as u32).collect();
        fastrand::Rng::with_seed(4).shuffle(&mut pages);
        let halves = [0, 1].map(|_| gpu.upload(&vec![u8::MAX; pages.len() * half_bytes]));
        let reach = BatchReach::of_states(columns);
        Self {
            gpu,
            host,
            rule: DeltaRule::prepare(&gpu.compiler, &gpu.pool, &gpu.stream, host.shape)
                .unwrap()
                .with_deterministic(is_deterministic),
            weights: DeltaWeights {
                taps: gpu.upload(&host.taps),
                log_rates: gpu.upload(&host.log_rates),
                step_biases: gpu.upload(&host.step_biases),
                norm: host.norm.upload(gpu),
            },
            states: StatePages::within(halves, half_bytes)
                .unwrap()
                .with_first_column(FOREIGN_COLUMNS),
            batch: Batch::reaching(&gpu.pool, &gpu.stream, [1, 3, 256], 0, reach).unwrap(),
            tables: pages.chunks(columns).map(Vec::from).collect(),
        }
    }

    /// Runs some tokens of each sequence. One with none is padding.
    fn step(&mut self, tokens: [Range<usize>; 3]) -> Result<[Vec<f32>; 3]> {
        let (gpu, stride, width) = (self.gpu, self.host.stride(), self.host.shape.value_width());
        let sequences = tokens.iter().zip(&self.tables).map(|(tokens, pages)| match tokens.len() {
            0 => BatchSequence::PADDING,
            rows => BatchSequence { rows, length: tokens.end, pages },
        });
        self.batch.upload(&gpu.stream, &sequences.collect::<Vec<_>>(), &[])?;
        let least = usize::from(self.batch.is_decode());
        let mut projections = Vec::new();
        for (tokens, all) in tokens.iter().zip(&self.host.sequences) {
            projections.extend(&all[tokens.start * stride..tokens.end * stride]);
            projections.extend(vec![f32::NAN; least.saturating_sub(tokens.len()) * stride]);
        }
        let mut output = gpu.output(self.batch.rows() * width);
        let mut operands = DeltaOperands {
            projections: &gpu.input(&projections),
            weights: &self.weights,
            states: &mut self.states,
            batch: &self.batch,
            output: &mut output.buffer,
            kept: None,
        };
        self.rule.execute(&gpu.stream, &mut operands)?;
        gpu.stream.synchronize()?;
        let mut rows = gpu.read(&output);
        Ok(tokens.map(|tokens| {
            let mut own: Vec<_> = rows.drain(..tokens.len().max(least) * width).collect();
            assert!(own.split_off(tokens.len() * width).iter().all(|padding| padding.is_nan()));
            own
        }))
    }

    /// All tokens, in steps that give each sequence so many rows in turn.
    fn run(&mut self, cuts: &[usize]) -> [Vec<f32>; 3] {
        let (mut outputs, mut ends) = (<[Vec<f32>; 3]>::default(), [0; 3]);
        for step in 0.. {
            let starts = ends;
            ends = [0, 1, 2].map(|it| LENGTHS[it].min(starts[it] + cuts[(step + it) % cuts.len()]));
            if starts == LENGTHS {
                break;
            }
            let new = self.step([0, 1, 2].map(|it| starts[it]..ends[it])).unwrap();
            outputs.iter_mut().zip(new).for_each(|(all, new)| all.extend(new));
        }
        outputs
    }
}

/// In the last, longer steps meet journals of every length.
const CUTS: [&[usize]; 4] = [&[200], &[1], &[1, 65, 2, 63, 3, 64], &[1, 1, 1, 10]];

#[test]
#[ignore = "needs a GPU"]
fn the_rule_matches_the_host_however_sequences_are_cut_and_whatever_their_pages_held() {
    // The first has too many heads for a relay.
    for (sizes, half_bytes) in [
        ([2, 128, 8, 8], 4096),
        ([2, 4, 128, 128], 32 << 10),
        ([1, 3, 24, 40], 48),
        ([2, 2, 64, 8], 512),
    ] {
        let host = Host::new(shape(sizes));
        let expected = [0, 1, 2].map(|sequence| host.expected(sequence));
        for gpu in gpus() {
            let mut layer = Layer::new(&gpu, &host, half_bytes, false);
            for cuts in CUTS {
                // Chunks round their inputs, the state, two triangles and two results.
                let tolerance = if cuts == [1] { 1.0 } else { 4.0 } * BF16_ROUNDING;
                for (actual, expected) in layer.run(cuts).iter().zip(&expected) {
                    assert_close(
                        actual,
                        expected,
                        host.shape.value_width(),
                        tolerance,
                        (sizes, cuts),
                    );
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_deterministic_rule_gives_the_same_bits_however_sequences_are_cut() {
    let host = Host::new(shape([1, 2, 128, 128]));
    for gpu in gpus() {
        let [whole, others @ ..] = CUTS.map(|cuts| Layer::new(&gpu, &host, 4096, true).run(cuts));
        assert!(others.iter().all(|other| *other == whole));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_heads_and_pages_are_named() {
    assert_refused(DeltaRule::check(shape([2, 4, 256, 128])), "head size is 256");
    assert_refused(DeltaRule::check(shape([2, 3, 64, 64])), "multiple of the 2 key heads");
    let host = Host::new(shape([1, 2, 16, 16]));
    for gpu in gpus() {
        let mut layer = Layer::new(&gpu, &host, 256, false);
        layer.tables[1][FOREIGN_COLUMNS + 1] = 777;
        for rows in [1, 4] {
            assert_refused(layer.step([0..1, 0..rows, 0..1]), "page 777");
        }
        layer.states = StatePages::allocate(&gpu.pool, &gpu.stream, host.shape, 1)
            .unwrap()
            .with_first_column(99);
        assert_refused(layer.step([0..1, 0..1, 0..1]), "the columns of a state's pages is 100");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_row_takes_its_own_gate() {
    for (gpu, features) in gpus().flat_map(|gpu| [(gpu.clone(), 13), (gpu, 4096)]) {
        let (values, gates) = (random(1, 5 * features, 1.0), [-200.0, -1.0, 0.0, 3.0, 200.0]);
        let mut output = gpu.guarded(&values);
        let gate = SigmoidGate::compile(&gpu.compiler).unwrap();
        gate.execute(&gpu.stream, &gpu.input(&gates), &mut output.buffer).unwrap();
        let gated = values.iter().enumerate().map(|(at, it)| it * sigmoid(gates[at / features]));
        assert_close(
            &gpu.read(&output),
            &gated.collect::<Vec<_>>(),
            features,
            BF16_ROUNDING,
            features,
        );
    }
}
