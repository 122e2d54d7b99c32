//! What the codes and scales of a type stand for.

use mircuda_types::{AffineOffset, Encoding};

use self::Levels::{Biased, Centred, Curve, Fp4, Signed};
use super::fields::Groups;
use crate::numbers::from_fp4;

pub(super) struct Coding {
    pub(super) group_size: usize,
    /// The groups that share each of a decoder's scales. If they are several, it gives their factors too.
    pub(super) nested_groups: usize,
    pub(super) levels: Levels,
    pub(super) decode: Decoder,
}

/// Reads one block.
pub(super) type Decoder = fn(&[u8], Groups);

/// What codes stand for, before they are scaled.
#[derive(Clone, Copy)]
pub(super) enum Levels {
    /// Whole numbers of so many bits, among which the middle one is zero.
    Centred(usize),
    /// Whole numbers of so many bits. Each group has a bias.
    Biased(usize),
    Fp4,
    /// Those of [`AffineOffset::CURVE`].
    Curve,
    /// The signed bytes of a codebook.
    Signed,
}

impl Coding {
    /// The encoding that holds the codes and scales as they are decoded, if there is one.
    pub(super) fn encoding(&self) -> Option<Encoding> {
        match self.flat_encoding()? {
            Encoding::Affine { bits, offset, .. } if self.nested_groups > 1 => {
                Some(Encoding::Nested { bits, offset })
            }
            flat => Some(flat),
        }
    }

    /// The same once they are [flattened](Self::flatten).
    pub(super) fn flat_encoding(&self) -> Option<Encoding> {
        let affine = |bits, offset| Encoding::Affine { bits, group_size: self.group_size, offset };
        match self.levels {
            Centred(bits) => Some(affine(bits, AffineOffset::Symmetric)),
            Biased(bits) => Some(affine(bits, AffineOffset::Bias)),
            Curve => Some(affine(4, AffineOffset::Curve)),
            Fp4 => Some(Encoding::MxFp4),
            Signed => None,
        }
    }

    /// The factors of one group.
    pub(super) fn factors(&self) -> usize {
        if let Biased(_) = self.levels { 2 } else { 1 }
    }

    /// Gives each group its own scale and bias. Going backwards, it overwrites none that it still needs.
    pub(super) fn flatten(&self, groups: &mut Groups) {
        if self.nested_groups == 1 {
            return;
        }
        for (group, factors) in groups.factors.chunks(self.factors()).enumerate().rev() {
            for (list, factor) in [&mut *groups.scales, groups.biases].into_iter().zip(factors) {
                list[group] = list[group / self.nested_groups] * f32::from(factor.cast_signed());
            }
        }
    }

    pub(super) fn widen(&self, mut groups: Groups, values: &mut [f32]) {
        self.flatten(&mut groups);
        match self.levels {
            Centred(bits) => {
                let zero = f32::from(1_u8 << (bits - 1));
                self.scale(groups, values, |code| f32::from(code) - zero);
            }
            Biased(_) => self.scale(groups, values, f32::from),
            Fp4 => self.scale(groups, values, |code| from_fp4(code & 15)),
            Curve => {
                self.scale(groups, values, |q| AffineOffset::CURVE[usize::from(q & 15)].into());
            }
            Signed => self.scale(groups, values, |code| code.cast_signed().into()),
        }
    }

    fn scale(&self, groups: Groups, values: &mut [f32], level: impl Fn(u8) -> f32) {
        let runs = values.chunks_mut(self.group_size).zip(groups.codes.chunks(self.group_size));
        for (group, (values, codes)) in runs.enumerate() {
            let (scale, bias) = (groups.scales[group], groups.biases[group]);
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = level(code) * scale + bias;
            }
        }
    }
}
