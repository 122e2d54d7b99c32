//! Shows whether routing varies. A model that keeps to a few experts decodes falsely fast.

use std::collections::BTreeSet;

/// Distinct experts, as means over the routed layers.
#[derive(Clone, Copy)]
pub struct Routing {
    /// In one decode step, on average.
    pub experts_per_step: f64,
    /// In all steps together.
    pub experts_per_run: f64,
}

impl Routing {
    /// Takes the experts that each layer chose in each step. `None` if no layer chose any.
    pub fn of(steps: &[Vec<Vec<u32>>]) -> Option<Self> {
        let layers = steps.first().map(Vec::len).filter(|&layers| layers > 0)?;
        let mean_distinct = |steps: &[Vec<Vec<u32>>]| {
            let distinct = |layer: usize| {
                steps.iter().flat_map(|step| &step[layer]).collect::<BTreeSet<_>>().len()
            };
            (0..layers).map(distinct).sum::<usize>() as f64 / layers as f64
        };
        Some(Self {
            experts_per_step: steps.chunks(1).map(mean_distinct).sum::<f64>() / steps.len() as f64,
            experts_per_run: mean_distinct(steps),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Routing;

    #[test]
    fn repeated_experts_count_once() {
        let steps =
            [vec![vec![0, 1, 1, 0], vec![0, 1, 2, 3]], vec![vec![0, 1, 1, 4], vec![3, 2, 1, 2]]];
        let routing = Routing::of(&steps).unwrap();
        assert_eq!((routing.experts_per_step, routing.experts_per_run), (3.0, 3.5));
        assert!(Routing::of(&[Vec::new()]).is_none());
    }
}
