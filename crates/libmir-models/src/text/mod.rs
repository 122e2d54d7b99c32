//! The tokenizer, chat template and generation settings of a checkpoint.
