//! Reads Hugging Face checkpoints into a plain description of a decoder.
