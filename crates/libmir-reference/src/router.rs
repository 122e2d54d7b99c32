//! Selects and weighs experts.

use libmir_models::{ExpertGroups, Weighting};

use crate::math::{sigmoid, softmax};

/// Keeps weights that are all zero from becoming NaN.
const LEAST_SUM: f32 = 1e-20;

/// The indices of `scores`, best first. The sort is stable, so ties go to the lowest.
fn ranking(scores: &[f32]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..scores.len()).collect();
    indices.sort_by(|&left, &right| {
        let (left, right) = (scores[left], scores[right]);
        right.partial_cmp(&left).unwrap_or(left.is_nan().cmp(&right.is_nan()))
    });
    indices
}

/// The `count` experts with the highest biased sigmoids in the best groups, each with its weight.
pub(crate) fn select_by_sigmoid(
    logits: &[f32],
    (biases, groups): (&[f32], ExpertGroups),
    count: usize,
    weighting: Weighting,
) -> Vec<(usize, f32)> {
    let scores: Vec<_> =
        logits.iter().zip(biases).map(|(&logit, bias)| sigmoid(logit) + bias).collect();
    let size = scores.len() / groups.count;
    let best_two =
        |group: &[f32]| ranking(group).into_iter().take(2).map(|index| group[index]).sum();
    let kept = &ranking(&scores.chunks(size).map(best_two).collect::<Vec<f32>>())[..groups.kept];
    let experts = ranking(&scores).into_iter().filter(|expert| kept.contains(&(expert / size)));
    let selected: Vec<_> =
        experts.take(count).map(|expert| (expert, sigmoid(logits[expert]))).collect();
    let total = match weighting {
        Weighting::AmongSelected => {
            selected.iter().map(|(_, weight)| weight).sum::<f32>() + LEAST_SUM
        }
        Weighting::AmongAll => 1.0,
    };
    selected.into_iter().map(|(expert, weight)| (expert, weight / total)).collect()
}

/// The `count` experts with the highest of one token's `logits`, each with its weight.
pub(crate) fn select(logits: &[f32], count: usize, weighting: Weighting) -> Vec<(usize, f32)> {
    let experts = ranking(logits);
    let weighed = match weighting {
        Weighting::AmongSelected => &experts[..count],
        Weighting::AmongAll => &experts,
    };
    let weights = softmax(weighed.iter().map(|&expert| logits[expert]).collect(), None);
    experts.into_iter().zip(weights).take(count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn experts(logits: &[f32], count: usize) -> Vec<usize> {
        let selected = select(logits, count, Weighting::AmongSelected);
        selected.into_iter().map(|(expert, _)| expert).collect()
    }

    #[test]
    fn ties_go_to_the_lowest_id_and_nan_comes_last() {
        assert_eq!(experts(&[1.0, 2.0, -0.0, 2.0, 0.0], 4), [1, 3, 0, 2]);
        assert_eq!(experts(&[f32::NAN, f32::NEG_INFINITY, -f32::NAN, 0.0], 3), [3, 1, 0]);
        assert_eq!(experts(&[f32::NAN; 4], 2), [0, 1]);
    }

    #[test]
    fn biases_and_groups_decide_the_choice_but_not_the_weights() {
        let biases = [0.9, 0.0, 0.5, 0.6];
        let choose =
            |groups, weighting| select_by_sigmoid(&[0.0; 4], (&biases, groups), 2, weighting);
        assert_eq!(choose(ExpertGroups::ONE, Weighting::AmongAll), [(0, 0.5), (3, 0.5)]);
        let halves = ExpertGroups { count: 2, kept: 1 };
        assert_eq!(choose(halves, Weighting::AmongSelected), [(3, 0.5), (2, 0.5)]);
    }

    #[test]
    fn the_softmax_runs_over_the_selected_or_over_all() {
        let weigh = |weighting| select(&[3.0; 4], 2, weighting);
        assert_eq!(weigh(Weighting::AmongSelected), [(0, 0.5), (1, 0.5)]);
        assert_eq!(weigh(Weighting::AmongAll), [(0, 0.25), (1, 0.25)]);
    }
}
