//! Routed models: their settings, and each way of storing experts.

mod banks;
mod dialects;
mod settings;

use libmir_models::{DecoderSpec, RoutedSpec};

fn routed(spec: &DecoderSpec, layer: usize) -> &RoutedSpec {
    spec.layers[layer].feed_forward.routed().unwrap()
}
