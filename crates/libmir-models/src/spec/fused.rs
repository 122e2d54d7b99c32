//! Lists the matrices that an engine multiplies in one launch.

use super::{LayerSpec, MatrixSpec, MlpSpec, RoutedSpec};

/// Matrices that are stacked into one weight, or into one bank of experts.
pub(crate) struct Fused<'a> {
    /// One kernel must serve all of these. A stack has none, since it can be cut into several products.
    pub(crate) experts: Vec<&'a MatrixSpec>,
    /// These take part if they are stored alike.
    pub(crate) others: Vec<&'a MatrixSpec>,
}

impl LayerSpec {
    pub(crate) fn fused(&self) -> Vec<Fused<'_>> {
        let stack = |others| Fused { experts: Vec::new(), others };
        let mut all = vec![stack(self.mixer.inputs().into_iter().map(|it| &it.weight).collect())];
        let routed = self.feed_forward.routed();
        let joined = routed.and_then(RoutedSpec::shared_like_the_others);
        if let (Some(mlp), None) = (self.feed_forward.dense(), joined) {
            all.push(stack(gate_and_up(mlp)));
        }
        if let Some(routed) = routed {
            all.extend([gate_and_up, down].map(|part| Fused {
                experts: routed.experts.iter().flat_map(part).collect(),
                others: joined.into_iter().flat_map(part).collect(),
            }));
        }
        all
    }
}

impl RoutedSpec {
    /// A shared expert that fits into the others' banks.
    fn shared_like_the_others(&self) -> Option<&MlpSpec> {
        let width = self.experts.first()?.gate.output_features();
        self.shared.as_ref().map(|it| &it.mlp).filter(|mlp| mlp.gate.output_features() == width)
    }
}

fn gate_and_up(mlp: &MlpSpec) -> Vec<&MatrixSpec> {
    vec![&mlp.gate.weight, &mlp.up.weight]
}

fn down(mlp: &MlpSpec) -> Vec<&MatrixSpec> {
    vec![&mlp.down.weight]
}
