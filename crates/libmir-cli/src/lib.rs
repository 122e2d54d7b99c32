//! The mir command.
