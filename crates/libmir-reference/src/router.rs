//! Selects and weighs experts.

use libmir_models::Weighting;

use crate::math::softmax;

/// The `count` experts with the highest of one token's `logits`, each with its weight.
pub(crate) fn select(logits: &[f32], count: usize, weighting: Weighting) -> Vec<(usize, f32)> {
    let mut experts: Vec<_> = (0..logits.len()).collect();
    // The sort is stable, so ties go to the lowest id.
    experts.sort_by(|&left, &right| {
        let (left, right) = (logits[left], logits[right]);
        right.partial_cmp(&left).unwrap_or(left.is_nan().cmp(&right.is_nan()))
    });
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
    fn the_softmax_runs_over_the_selected_or_over_all() {
        let weigh = |weighting| select(&[3.0; 4], 2, weighting);
        assert_eq!(weigh(Weighting::AmongSelected), [(0, 0.5), (1, 0.5)]);
        assert_eq!(weigh(Weighting::AmongAll), [(0, 0.25), (1, 0.25)]);
    }
}
