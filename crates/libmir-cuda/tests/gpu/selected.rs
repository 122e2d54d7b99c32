//! The prepared products on selected experts, and the routing of a session.

use std::collections::HashSet;

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::{
    AffineQuantizedConfig, AffineQuantizedTensors, AffineQuantizedWeight, CudaBackend, CudaTensor,
    GatedActivation, Routing, SelectedAffinePairWeights, TensorType,
};

use crate::quantized::{COLUMNS, FEATURES, TOLERANCE, tensor};
use crate::support::{
    Fixture, assert_refused, backend, backends, blank, options, product, random, read,
    relative_error, table, upload, widen,
};

const EXPERTS: usize = 4;
const SELECTIONS: usize = 2;
const TOKENS: usize = 6;
const SELECTED: [u32; TOKENS * SELECTIONS] = [3, 0, 1, 3, 0, 1, 3, 1, 0, 3, 1, 0];

/// 8-bit matrices with one group a row.
struct Stack {
    codes: Vec<u8>,
    scale: f32,
}

impl Stack {
    fn new(seed: u64) -> Self {
        let mut codes = vec![0; EXPERTS * FEATURES * COLUMNS];
        fastrand::Rng::with_seed(seed).fill(&mut codes);
        Self { codes, scale: seed as f32 / 1024.0 }
    }

    fn upload(&self, backend: &CudaBackend) -> [CudaTensor; 3] {
        let floats = |name, value: f32| {
            tensor(
                backend,
                name,
                TensorType::F32,
                &[EXPERTS, FEATURES, 1],
                &[value; EXPERTS * FEATURES],
            )
        };
        let codes =
            tensor(backend, "w", TensorType::U32, &[EXPERTS, FEATURES, COLUMNS / 4], &self.codes);
        [codes, floats("s", self.scale), floats("b", self.scale * -128.0)]
    }

    /// Assignment `a` multiplies row `a / share` of `input`.
    fn multiply(&self, input: &[f32], share: usize) -> Vec<Vec<f32>> {
        let values: Vec<f32> =
            self.codes.iter().map(|&code| (f32::from(code) - 128.0) * self.scale).collect();
        let matrix = |expert: u32| values.chunks(FEATURES * COLUMNS).nth(expert as usize).unwrap();
        SELECTED
            .iter()
            .enumerate()
            .map(|(a, &expert)| {
                product(&input[a / share * COLUMNS..][..COLUMNS], matrix(expert), COLUMNS)
            })
            .collect()
    }
}

fn named([weight, scales, biases]: &[CudaTensor; 3]) -> AffineQuantizedTensors<'_> {
    AffineQuantizedTensors { weight, scales, biases }
}

fn config() -> AffineQuantizedConfig {
    AffineQuantizedConfig::new(COLUMNS, FEATURES, COLUMNS, 8).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gate_and_up_come_apart_or_activated() {
    let (stacks, input) = ([Stack::new(1), Stack::new(2)], random(3, TOKENS * COLUMNS));
    let [gates, ups] = stacks.each_ref().map(|stack| stack.multiply(&widen(&input), SELECTIONS));
    let pairs: Vec<f32> =
        gates.iter().zip(&ups).flat_map(|(gate, up)| [&gate[..], up].concat()).collect();
    let activated: Vec<f32> = gates
        .concat()
        .iter()
        .zip(ups.concat())
        .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
        .collect();
    for backend in backends() {
        let [gate, up] = stacks.each_ref().map(|stack| stack.upload(&backend));
        let weights =
            SelectedAffinePairWeights::new(&backend, named(&gate), named(&up), COLUMNS).unwrap();
        let layout = weights.bank().layout();
        assert!(layout.is_gated() && layout.matrices() == EXPERTS);
        let operands = |tokens: usize| {
            (
                upload(&backend, &input[..tokens * COLUMNS]),
                upload(&backend, &SELECTED[..tokens * SELECTIONS]),
            )
        };

        let ((row, selected), mut output) =
            (operands(1), blank(&backend, SELECTIONS * 2 * FEATURES));
        let prepare_pair = |experts| {
            backend.prepare_selected_affine_pair_bf16_linear(config(), experts, SELECTIONS).unwrap()
        };
        prepare_pair(EXPERTS).execute(&row, &weights, &selected, &mut output).unwrap();
        assert!(relative_error(&read(&backend, &output), &pairs[..output.len()]) < TOLERANCE);
        assert_refused(
            prepare_pair(5).execute(&row, &weights, &selected, &mut output),
            "`w + w` is 4 of",
        );

        let silu = GatedActivation::Silu;
        let single =
            backend.prepare_selected_affine_gated_bf16_linear(config(), EXPERTS, SELECTIONS, silu);
        let batched = backend.prepare_batched_selected_affine_gated_bf16_linear(
            50,
            config(),
            EXPERTS,
            SELECTIONS,
            silu,
        );
        for (gated, tokens) in [(single, 1), (batched, TOKENS)] {
            let ((rows, selected), mut output) =
                (operands(tokens), blank(&backend, tokens * SELECTIONS * FEATURES));
            gated.unwrap().execute(&rows, &weights, &selected, &mut output).unwrap();
            assert!(
                relative_error(&read(&backend, &output), &activated[..output.len()]) < TOLERANCE
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn down_projections_are_summed_with_their_weights() {
    let (stack, input, weights) =
        (Stack::new(1), random(3, SELECTED.len() * COLUMNS), widen(&random(4, SELECTED.len())));
    let mut expected = [0.0; TOKENS * FEATURES];
    for (a, values) in stack.multiply(&widen(&input), 1).into_iter().enumerate() {
        expected[a / SELECTIONS * FEATURES..]
            .iter_mut()
            .zip(values)
            .for_each(|(sum, value)| *sum += weights[a] * value);
    }
    for backend in backends() {
        let weight =
            AffineQuantizedWeight::new(&backend, named(&stack.upload(&backend)), COLUMNS).unwrap();
        let single =
            backend.prepare_selected_affine_reduce_bf16_linear(config(), EXPERTS, SELECTIONS);
        let batched = backend.prepare_batched_selected_affine_reduce_bf16_linear(
            50,
            config(),
            EXPERTS,
            SELECTIONS,
        );
        for (reduce, tokens) in [(single, 1), (batched, TOKENS)] {
            let (count, mut output) = (tokens * SELECTIONS, blank(&backend, tokens * FEATURES));
            let routing = Routing {
                selected: &upload(&backend, &SELECTED[..count]),
                weights: &upload(&backend, &weights[..count]),
            };
            reduce
                .unwrap()
                .execute(
                    &upload(&backend, &input[..count * COLUMNS]),
                    &weight,
                    routing,
                    &mut output,
                )
                .unwrap();
            assert!(
                relative_error(&read(&backend, &output), &expected[..output.len()]) < TOLERANCE
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn prefill_and_decode_route_alike_and_not_always_the_same() {
    let fixtures = Fixture::all().into_iter().filter(|fixture| {
        fixture.checkpoint.spec().layers.iter().any(|layer| layer.feed_forward.routed().is_some())
    });
    let (backend, id, mut checked) = (backend(), Uuid::new_v4(), 0);
    for fixture in fixtures {
        let (mut session, count) = (fixture.session(&backend, options(1)), fixture.tokens.len());
        let table = table(0, count);
        let mut route = |positions| {
            let input = Input::Tokens(&fixture.tokens);
            let sequences = [SequenceStep::new(id, input, &table, SamplingLogits::None)];
            let step = Step::new(&sequences).with_readback(Readback::Logits(positions));
            session.enqueue(&step).unwrap();
            session.read().unwrap();
            session.read_routing().unwrap()
        };
        let (prompt, narrowed) = (route(Positions::All), route(Positions::Last));
        session.decode(id, fixture.tokens[count - 1], &table).unwrap();
        let layers = &fixture.checkpoint.spec().layers;
        let routed =
            (0..layers.len()).filter(|&layer| layers[layer].feed_forward.routed().is_some());
        for (index, (last, layer)) in session.read_routing().unwrap().iter().zip(routed).enumerate()
        {
            let narrowed_rows = if layer + 1 == layers.len() { 1 } else { count };
            for (all, rows) in [(&prompt[index], count), (&narrowed[index], narrowed_rows)] {
                assert_eq!(all.len(), rows * last.len());
                assert_eq!(
                    HashSet::<_>::from_iter(&all[all.len() - last.len()..]),
                    HashSet::from_iter(last)
                );
            }
            assert!(HashSet::<_>::from_iter(&prompt[index]).len() > last.len());
            checked += 1;
        }
    }
    assert!(checked >= 5);
}
