//! Servers on loopback, on the CPU reference or on a scripted executor.

mod answers;
mod clients;
mod faults;
mod images;
mod properties;
mod refusals;
mod script;
mod support;
