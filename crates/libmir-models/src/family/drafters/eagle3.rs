//! EAGLE-3: a chain whose first layer attends from an embedding and a feature side by side.

use super::stack::{LAYER_SECTION, Stack, flattened};
use crate::{
    ChainEntry, ChainSpec, Config, DecoderSpec, DraftMethod, DraftingSpec, Mixer, ModelFiles,
    Result,
};

const SECTION: &str = "eagle_config";
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

pub(super) fn describe(files: &mut ModelFiles, target: &DecoderSpec) -> Result<DecoderSpec> {
    let renamed =
        files.tensors.drain().map(|(name, it)| (name.replace("midlayer.", "layers.0."), it));
    files.tensors = renamed.collect();
    let (root, settings) = (files.config(), flattened(files.config(), SECTION)?);
    let is_on = |key| settings.flag(key).map(Option::unwrap_or_default);
    let mut stack =
        Stack::new(files, root.section(LAYER_SECTION)?.unwrap_or_else(|| root.clone()), target)?;

    let (width, first) = (stack.spec.hidden_size, &mut stack.spec.layers[0]);
    stack.spec.embedding_norm = first.attention_norm.take();
    if let Mixer::Attention(attention) = &mut first.mixer {
        let inputs = [&mut attention.query, &mut attention.key, &mut attention.value];
        inputs.into_iter().chain(&mut attention.gate).for_each(|input| input.weight.columns *= 2);
    }
    let (taps, tap_width) = (taps(root, target.layers.len())?, target.hidden_size);
    let fusion = stack.fusion(&taps, TAPS)?;
    let tap_norms = match (is_on("norm_before_fc")?, is_on("fc_norm")?) {
        (false, false) => Vec::new(),
        (true, false) => vec![stack.model.norm("input_norm", taps.len() * tap_width)?],
        (false, true) => {
            let norm = |tap| stack.model.norm(&format!("fc_norm.{tap}"), tap_width);
            (0..taps.len()).map(norm).collect::<Result<_>>()?
        }
        (true, true) => return Err(settings.invalid("fc_norm", "off beside `norm_before_fc`")),
    };
    let entry = ChainEntry::Direct { is_normed: is_on("norm_before_residual")? };
    let drafting = DraftingSpec {
        taps,
        tap_norms,
        fusion: Some(fusion),
        feature_norm: Some(stack.model.norm("layers.0.hidden_norm", width)?),
        ..DraftingSpec::new(DraftMethod::Chain(ChainSpec::new(entry, is_on("norm_output")?)))
    };
    stack.finish("eagle3", files, drafting)
}

/// Some trainers number a stream by the layer that gave it. They nest the list, and it begins with 1.
fn taps(root: &Config, layers: usize) -> Result<Vec<usize>> {
    Ok(match root.section(SECTION)?.unwrap_or_default().indices(TAPS)? {
        Some(taps) if taps.first() == Some(&1) => {
            taps.iter().map(|tap| tap.saturating_add(1)).collect()
        }
        Some(taps) => taps,
        None => {
            root.indices(TAPS)?.unwrap_or_else(|| vec![2, layers / 2, layers.saturating_sub(3)])
        }
    })
}
