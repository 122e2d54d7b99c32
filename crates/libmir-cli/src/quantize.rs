//! The flag that quantizes a model as it loads.

use anyhow::Result;
use libmir_models::{Checkpoint, Quantization};

use crate::terminal::note;

#[derive(clap::Args)]
pub struct QuantizeArgs {
    /// Quantize the projections at load: affineB-g32, -g64, -g128 or -row with B of 2, 3, 4, 5, 6
    /// or 8 bits, nvfp4, mxfp4 or mxfp8
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantization>,
}

impl QuantizeArgs {
    pub fn is_set(&self) -> bool {
        self.quantize.is_some()
    }

    /// Quantizes if that was asked for, and says where the format did not fit.
    pub fn apply(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        let Some(format) = self.quantize else { return Ok(checkpoint) };
        let checkpoint = checkpoint.quantize(format)?;
        checkpoint.quantization_notes().iter().for_each(note);
        Ok(checkpoint)
    }
}
