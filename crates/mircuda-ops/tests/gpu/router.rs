use mircuda_ops::{
    ExpertChoice, ExpertGroups, Router, RouterOperands, RouterSettings, Routing, SharedExpert,
    SigmoidRanking, Weighting,
};

use crate::experts_case::Layer;
use crate::support::{Gpu, assert_close, assert_refused, gpus, random};

fn route(
    gpu: &Gpu,
    logits: &[f32],
    experts: usize,
    settings: &RouterSettings,
) -> (Vec<u32>, Vec<f32>) {
    let assignments = logits.len() / experts * settings.assignments();
    let (mut selected, mut weights) =
        (gpu.upload(&vec![u32::MAX; assignments]), gpu.output(assignments));
    let logits = &gpu.guarded(logits).buffer;
    let mut operands =
        RouterOperands { logits, settings, selected: &mut selected, weights: &mut weights.buffer };
    Router::compile(&gpu.compiler).unwrap().execute(&gpu.stream, &mut operands).unwrap();
    (gpu.stream.read(&selected).unwrap(), gpu.read(&weights))
}

#[test]
#[ignore = "needs a GPU"]
fn the_router_takes_the_best_experts_with_each_weighting() {
    for gpu in gpus() {
        for (experts, selections, weighting) in [
            (128, 8, Weighting::AmongAll),
            (1000, 32, Weighting::AmongSelected),
            (3, 3, Weighting::AmongAll),
        ] {
            // These are BF16 values, so many of them tie.
            let (logits, scales) = (random(1, 9 * experts, 2.0), random(2, experts, 1.0));
            let (mut best, mut weights) = (Vec::new(), Vec::new());
            for row in logits.chunks(experts) {
                let mut order: Vec<usize> = (0..experts).collect();
                order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
                let counted = if weighting == Weighting::AmongAll { experts } else { selections };
                let total: f32 = order[..counted].iter().map(|&expert| row[expert].exp()).sum();
                best.extend(order[..selections].iter().map(|&expert| expert as u32));
                weights.extend(
                    order[..selections]
                        .iter()
                        .map(|&expert| row[expert].exp() / total * scales[expert]),
                );
            }
            let mut settings = RouterSettings::new(selections, weighting);
            settings.expert_scales = Some(gpu.guarded(&scales).buffer);
            let actual = route(&gpu, &logits, experts, &settings);
            assert_eq!(actual.0, best);
            assert_close(&actual.1, &weights, selections, 1e-5, experts);
        }
    }
}

/// The first three are ranked inside the vector kernels, and the others by a launch of their own.
#[test]
#[ignore = "needs a GPU"]
fn an_mlp_chooses_from_logits_as_the_router_does() {
    for (tokens, selections, experts, weighting, shared) in [
        (1, 3, 5, Weighting::AmongSelected, None),
        (7, 8, 256, Weighting::AmongAll, None),
        (2, 9, 257, Weighting::AmongSelected, Some(SharedExpert::Gated)),
        (2, 2, 300, Weighting::AmongSelected, None),
        (20, 2, 40, Weighting::AmongAll, None),
    ] {
        let host = Layer::new(tokens, selections, experts, 64, 32).on_host();
        let (logits, extra) = (random(1, tokens * experts, 2.0), usize::from(shared.is_some()));
        for gpu in gpus() {
            let (mut layer, mut settings) =
                (host.upload(&gpu), RouterSettings::new(selections - extra, weighting));
            settings.expert_scales = Some(gpu.guarded(&random(2, experts - extra, 1.0)).buffer);
            settings.shared = shared;
            let (best, shares) = route(&gpu, &logits, experts, &settings);
            let given = Routing { selected: &gpu.upload(&best), weights: &gpu.upload(&shares) };
            let expected = gpu.read(&layer.mlp_with(ExpertChoice::Given(given)).unwrap());

            let (mut selected, mut weights) =
                (gpu.upload(&vec![u32::MAX; best.len()]), gpu.output(best.len()));
            let mut run = |logits: &[f32]| {
                layer.mlp_with(ExpertChoice::FromLogits(RouterOperands {
                    logits: &gpu.guarded(logits).buffer,
                    settings: &settings,
                    selected: &mut selected,
                    weights: &mut weights.buffer,
                }))
            };
            assert_refused(run(&logits.repeat(2)), "logits");
            assert_eq!(gpu.read(&run(&logits).unwrap()), expected, "{experts} experts");
            assert_eq!((gpu.stream.read(&selected).unwrap(), gpu.read(&weights)), (best, shares));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_of_nan_gets_distinct_valid_experts() {
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    let logits = [[nan; 4], [nan, low, nan, 1.0], [0.0, 2.0, 2.0, 2.0]].concat();
    for gpu in gpus() {
        let (selected, weights) =
            route(&gpu, &logits, 4, &RouterSettings::new(3, Weighting::AmongSelected));
        assert_eq!(selected, [0, 1, 2, 3, 1, 0, 1, 2, 3]);
        assert_eq!(weights[6..], [1.0 / 3.0; 3]);
    }
}

fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

/// The indices of the best `count` of `scores`, in their order.
fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count].into()
}

fn best_in_groups(mut scores: Vec<f32>, groups: ExpertGroups, count: usize) -> Vec<usize> {
    let size = scores.len() / groups.count;
    let sums: Vec<f32> =
        scores.chunks(size).map(|it| best(it, 2).iter().map(|&i| it[i]).sum()).collect();
    for &group in &best(&sums, groups.count)[groups.kept..] {
        scores[group * size..][..size].fill(f32::NEG_INFINITY);
    }
    best(&scores, count)
}

#[test]
#[ignore = "needs a GPU"]
fn sigmoids_rank_with_their_biases_in_the_best_groups_beside_a_shared_expert() {
    let groups = |count, kept| ExpertGroups { count, kept };
    for (experts, selections, groups, weighting, shared) in [
        (256, 8, groups(8, 4), Weighting::AmongSelected, SharedExpert::Plain),
        (64, 4, ExpertGroups::ONE, Weighting::AmongAll, SharedExpert::Gated),
        (6, 2, groups(3, 1), Weighting::AmongSelected, SharedExpert::Gated),
    ] {
        let width = experts + usize::from(shared == SharedExpert::Gated);
        let (logits, biases) = (random(1, 9 * width, 2.0), random(2, experts, 0.3));
        let (mut chosen, mut weights) = (Vec::new(), Vec::new());
        for row in logits.chunks(width) {
            let scores = row.iter().zip(&biases).map(|(&logit, bias)| sigmoid(logit) + bias);
            let best = best_in_groups(scores.collect(), groups, selections);
            let shares = best.iter().map(|&expert| sigmoid(row[expert]));
            let total = if weighting == Weighting::AmongAll { 1.0 } else { shares.clone().sum() };
            weights.extend(shares.map(|share| 2.5 * share / total));
            weights.push(row.get(experts).map_or(1.0, |&gate| sigmoid(gate)));
            chosen.extend(best.into_iter().chain([experts]).map(|expert| expert as u32));
        }
        for gpu in gpus() {
            let mut settings = RouterSettings::new(selections, weighting);
            settings.sigmoid = Some(SigmoidRanking { biases: gpu.guarded(&biases).buffer, groups });
            (settings.scale, settings.shared) = (2.5, Some(shared));
            let actual = route(&gpu, &logits, width, &settings);
            assert_eq!(actual.0, chosen);
            assert_close(&actual.1, &weights, selections, 1e-3, experts);
        }
    }
}
