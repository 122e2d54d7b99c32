//! Servers on loopback, on the CPU reference or on a scripted executor.

mod answers;
mod clients;
mod faults;
mod images;
mod models;
mod overload;
mod properties;
mod refusals;
mod scopes;
mod script;
mod support;
