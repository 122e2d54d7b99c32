//! How a session computes.

use libmir_runtime::SessionOptions;
use libmir_runtime::kv::KvElement;
use serde::Serialize;

#[derive(clap::Args)]
pub struct SessionArgs {
    /// Give a request the same logits, bit for bit, however it is batched, chunked or cached
    #[arg(long)]
    pub deterministic: bool,
    /// The number type of stored keys and values
    #[arg(long, value_name = "TYPE", default_value = "bf16", ignore_case = true)]
    pub kv_dtype: KvType,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    Bf16,
    Fp8,
}

impl SessionArgs {
    /// The flags' settings, with the default sizes.
    pub fn options(&self) -> SessionOptions {
        let options = SessionOptions::new().with_kv_element(self.kv_element());
        options.with_deterministic(self.deterministic)
    }

    pub fn kv_element(&self) -> KvElement {
        match self.kv_dtype {
            KvType::Bf16 => KvElement::Bf16,
            KvType::Fp8 => KvElement::Fp8,
        }
    }
}
