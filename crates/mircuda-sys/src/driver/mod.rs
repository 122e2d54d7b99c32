//! The CUDA driver.

mod api;
mod context;
mod device;
mod graph;
mod memory;
mod module;
mod stream;
mod tensor_map;

pub use context::Context;
pub use device::{DeviceProperties, device_count, device_properties, driver_version};
pub use graph::Graph;
pub use memory::{DeviceAddress, HostMemory, MemoryPool};
pub use module::{Function, Launch, Module};
pub use stream::{Event, Stream};
pub use tensor_map::{Swizzle, TensorElement, TiledTensor};
