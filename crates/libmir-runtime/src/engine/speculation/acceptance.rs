/// How many drafts a prior counts as.
const PRIOR_WEIGHT: f32 = 2.0;

/// How often a draft is right if all before it are. Old steps fade, so that a drafter which has been
/// wrong gets another chance.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine) struct Acceptance {
    right: f32,
    tried: f32,
}

impl Acceptance {
    /// Keeps this share of what it knows.
    pub fn fade(&mut self, kept: f32) {
        (self.right, self.tried) = (self.right * kept, self.tried * kept);
    }

    /// Drafts after a wrong one say nothing.
    pub fn note(&mut self, drafts: usize, accepted: usize) {
        self.right += accepted as f32;
        self.tried += drafts.min(accepted + 1) as f32;
    }

    pub fn rate(self, prior: f32) -> f32 {
        (self.right + PRIOR_WEIGHT * prior) / (self.tried + PRIOR_WEIGHT)
    }
}
