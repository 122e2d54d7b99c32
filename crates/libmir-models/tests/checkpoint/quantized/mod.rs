//! Quantized checkpoints. The fixtures show that we read what each tool writes; the matrices built
//! here reach the shapes, codes and faults that no fixture has.

mod codes;
mod formulas;
mod inputs;
mod layouts;
mod quantizer;
mod random;
mod refusals;
mod settings;
mod synthetic;
