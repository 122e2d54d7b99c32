//! Sorts the layers of attention by what they keep.

use libmir_runtime::kv::Retention;

use super::shelves::{LayerPlace, Shelves};
use crate::spec::DecoderSpec;

/// The first group holds the tokens' ids, so it must keep all of them. If no layer does, this share of
/// the layers joins it, which keeps a page to as many blocks.
const KEEPING_DIVISOR: usize = 8;
/// A whole page may be larger by this share than if every layer kept all.
const WASTE_DIVISOR: usize = 8;

/// The layers that have keys of their own, by what they keep. The first group keeps all.
pub(super) type Members = Vec<(Retention, Vec<usize>)>;

/// A column that few layers fill would waste more than their window saves a short sequence. So as many
/// sliding layers keep all as it takes to make the columns nearly full.
pub(super) fn frugal_groups(spec: &DecoderSpec) -> Members {
    let (count, whole) = (spec.layers.len(), group_layers(spec, spec.layers.len()));
    let least = page_shelves(spec, &whole);
    let is_frugal = |it: &Members| page_shelves(spec, it) <= least + least.div_ceil(WASTE_DIVISOR);
    (0..count).map(|keeping| group_layers(spec, keeping)).find(is_frugal).unwrap_or(whole)
}

fn page_shelves(spec: &DecoderSpec, members: &Members) -> usize {
    let shelves = Shelves::new(spec, &members[0].1);
    let places = &mut vec![LayerPlace::default(); spec.layers.len()];
    members.iter().map(|(_, layers)| shelves.count * shelves.place(spec, 0, layers, places)).sum()
}

/// The first `keeping` of the sliding layers join those that keep all.
fn group_layers(spec: &DecoderSpec, mut keeping: usize) -> Members {
    let layers =
        spec.layers.iter().enumerate().filter_map(|(index, it)| Some((index, it.mixer.kv()?)));
    let owners = layers.filter(|(_, attention)| attention.shares.is_none());
    let window = |window: Option<usize>| window.filter(|&window| window < spec.max_context);
    let mut windows: Vec<_> =
        owners.map(|(index, attention)| (index, window(attention.window))).collect();
    if windows.iter().all(|(_, window)| window.is_some()) {
        keeping = keeping.max(windows.len().div_ceil(KEEPING_DIVISOR));
    }
    let sliding = windows.iter_mut().filter(|(_, window)| window.is_some());
    sliding.take(keeping).for_each(|(_, window)| *window = None);
    let mut groups = vec![(Retention::All, Vec::new())];
    for (layer, window) in windows {
        let retention = window.map_or(Retention::All, Retention::Window);
        match groups.iter_mut().find(|(known, _)| *known == retention) {
            Some((_, layers)) => layers.push(layer),
            None => groups.push((retention, vec![layer])),
        }
    }
    groups
}
