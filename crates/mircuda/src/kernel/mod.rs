//! Device code: loading it, declaring its signatures and launching it.

mod arguments;
mod compiler;
mod export;
mod function;
mod image;
mod launch;
mod module;
mod source;
mod tensor_map;
mod typed;

pub use self::arguments::{KernelArgument, KernelArguments, KernelValue};
pub use self::compiler::Compiler;
pub use self::export::KernelSignature;
pub use self::image::KernelImage;
pub use self::launch::LaunchConfig;
pub use self::module::Module;
pub use self::source::{CompileOptions, KernelSource};
pub use self::tensor_map::{TensorMap, TensorMapElement};
pub use self::typed::TypedKernel;
