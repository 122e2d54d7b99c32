//! Compares each operation with a plain host version, on both kernel paths.

mod attention;
mod attention_host;
mod attention_scene;
mod experts;
mod experts_case;
mod large;
mod linear;
mod linear_case;
mod pages;
mod quantized;
mod quantized_host;
mod rows;
mod sampler;
mod support;
