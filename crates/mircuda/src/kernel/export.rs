use super::KernelArguments;

/// The name and parameters of a kernel, as [`cuda_export!`](crate::cuda_export) declares them.
pub trait KernelSignature {
    /// The kernel's `extern "C"` name.
    const SYMBOL: &'static str;

    /// The tuple that a launch takes.
    type Arguments<'a>: KernelArguments;
}

/// Declares a kernel's signature as a type, so that a launch takes only those arguments.
///
/// A parameter is a `&DeviceBuffer<T>`, a `&mut DeviceBuffer<T>`, an `Option` of either (`None` is
/// a null pointer) or a [`KernelValue`](crate::KernelValue). Attributes and a visibility may come
/// first, and `;` separates several kernels.
///
/// ```no_run
/// use mircuda::{
///     CompileOptions, Compiler, Context, DeviceBuffer, KernelSource, LaunchConfig, MemoryPool,
///     Stream, cuda_export,
/// };
///
/// // `cuda_kernel_file!("scale.cu")` embeds a file instead.
/// const SOURCE: KernelSource = KernelSource::new(
///     "scale.cu",
///     r#"extern "C" __global__ void scale(float* values, float factor) {
///            values[threadIdx.x] *= factor;
///        }"#,
/// );
/// cuda_export!(Scale = "scale"(values: &mut DeviceBuffer<f32>, factor: f32));
///
/// # fn main() -> mircuda::Result<()> {
/// let context = Context::new(0)?;
/// let stream = Stream::new(&context)?;
/// let module = Compiler::new(&context)?.compile(SOURCE, &CompileOptions::default())?;
/// let mut values = MemoryPool::new(&context)?.upload(&stream, &[1.0, 2.0])?;
///
/// let config = LaunchConfig { grid: (1, 1, 1), block: (2, 1, 1), shared_memory_bytes: 0 };
/// // SAFETY: there is one thread for each value.
/// unsafe { module.kernel::<Scale>()?.launch(&stream, config, (&mut values, 3.0)) }?;
/// assert_eq!(stream.read(&values)?, [3.0, 6.0]);
/// # Ok(())
/// # }
/// ```
///
/// An output that is not borrowed mutably does not compile:
///
/// ```compile_fail,E0308
/// # use mircuda::*;
/// cuda_export!(Scale = "scale"(values: &mut DeviceBuffer<f32>, factor: f32));
///
/// fn scale(kernel: TypedKernel<Scale>, on: Stream, config: LaunchConfig, values: DeviceBuffer<f32>) {
///     unsafe { kernel.launch(&on, config, (&values, 3.0)) };
/// }
/// ```
#[macro_export]
macro_rules! cuda_export {
    ($(
        $(#[$attribute:meta])* $visibility:vis $name:ident = $symbol:literal($($parameters:tt)*)
    );+ $(;)?) => {$(
        #[doc = concat!("The kernel `", $symbol, "`.\n")]
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        $visibility struct $name;

        impl $crate::KernelSignature for $name {
            const SYMBOL: &'static str = $symbol;
            type Arguments<'a> = $crate::__argument_tuple!('a [] $($parameters)*);
        }
    )+};
}

/// Turns a parameter list into a tuple type whose borrows have the lifetime `$a`.
#[doc(hidden)]
#[macro_export]
macro_rules! __argument_tuple {
    ($a:lifetime [$($done:ty,)*]) => { ($($done,)*) };
    ($a:lifetime [$($done:ty,)*] $name:ident: &mut $buffer:ty $(, $($rest:tt)*)?) => {
        $crate::__argument_tuple!($a [$($done,)* &$a mut $buffer,] $($($rest)*)?)
    };
    ($a:lifetime [$($done:ty,)*] $name:ident: &$buffer:ty $(, $($rest:tt)*)?) => {
        $crate::__argument_tuple!($a [$($done,)* &$a $buffer,] $($($rest)*)?)
    };
    ($a:lifetime [$($done:ty,)*] $name:ident: Option<&mut $buffer:ty> $(, $($rest:tt)*)?) => {
        $crate::__argument_tuple!($a [$($done,)* Option<&$a mut $buffer>,] $($($rest)*)?)
    };
    ($a:lifetime [$($done:ty,)*] $name:ident: Option<&$buffer:ty> $(, $($rest:tt)*)?) => {
        $crate::__argument_tuple!($a [$($done,)* Option<&$a $buffer>,] $($($rest)*)?)
    };
    ($a:lifetime [$($done:ty,)*] $name:ident: $value:ty $(, $($rest:tt)*)?) => {
        $crate::__argument_tuple!($a [$($done,)* $value,] $($($rest)*)?)
    };
}
