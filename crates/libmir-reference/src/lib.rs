//! Runs a decoder on the CPU in f32.
