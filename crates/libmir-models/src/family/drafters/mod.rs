//! Drafters that are published apart from their targets. Each is a known family's layers, fed another way.

mod assistant;
mod dflash;
mod eagle3;
mod stack;

use crate::{DecoderSpec, ModelFiles, Result};

/// Describes the files as a drafter for `target`, unless they hold a model that runs alone.
pub(crate) fn drafter(files: &mut ModelFiles, target: &DecoderSpec) -> Result<Option<DecoderSpec>> {
    const KIND: &str = "speculators_model_type";
    let config = files.config();
    let classes = config.texts("architectures")?.unwrap_or_default().concat();
    match (config.text(KIND)?, config.text("model_type")?) {
        (Some("eagle3"), _) => eagle3::describe(files, target),
        (Some("dflash"), _) => dflash::describe(files, target),
        (Some(_), _) => Err(config.unsupported(KIND, "drafters: eagle3, dflash")),
        (_, Some("gemma4_assistant" | "gemma4_unified_assistant")) => {
            assistant::describe(files, target)
        }
        _ if classes.contains("DFlash") => dflash::describe(files, target),
        _ if classes.contains("Eagle3") || config.get("draft_vocab_size").is_some() => {
            eagle3::describe(files, target)
        }
        _ => return Ok(None),
    }
    .map(Some)
}
