//! The types that a kernel can take.

use std::ffi::c_void;
use std::ptr;

use bytemuck::Pod;

use crate::{DeviceBuffer, Result, Stream, TensorMap, bf16, f16};

/// A type that a kernel takes by value.
///
/// # Safety
/// The type has the layout of its counterpart in CUDA C++, as a `#[repr(C)]` struct of such types
/// does.
pub unsafe trait KernelValue: Copy {}

macro_rules! kernel_values {
    ($($value:ty),+) => {$(
        // SAFETY: CUDA C++ has a type of the same layout.
        unsafe impl KernelValue for $value {}
    )+};
}
kernel_values!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);
kernel_values!(bool, bf16, f16, f32, f64, TensorMap);

// SAFETY: device addresses are as wide as the host's.
unsafe impl<T> KernelValue for *const T {}
// SAFETY: device addresses are as wide as the host's.
unsafe impl<T> KernelValue for *mut T {}

/// One argument of a kernel: a [`KernelValue`], a borrowed buffer, or an optional one, whose `None`
/// is a null pointer.
pub trait KernelArgument {
    /// What the kernel receives.
    type Value: KernelValue;

    /// Gives that value, and records a buffer's use on `stream`.
    fn into_value(self, stream: &Stream) -> Result<Self::Value>;
}

impl<T: KernelValue> KernelArgument for T {
    type Value = T;

    fn into_value(self, _: &Stream) -> Result<T> {
        Ok(self)
    }
}

impl<T: Pod> KernelArgument for &DeviceBuffer<T> {
    type Value = *const T;

    fn into_value(self, stream: &Stream) -> Result<*const T> {
        stream.pointer(self)
    }
}

impl<T: Pod> KernelArgument for &mut DeviceBuffer<T> {
    type Value = *mut T;

    fn into_value(self, stream: &Stream) -> Result<*mut T> {
        stream.pointer_mut(self)
    }
}

impl<T: Pod> KernelArgument for Option<&DeviceBuffer<T>> {
    type Value = *const T;

    fn into_value(self, stream: &Stream) -> Result<*const T> {
        self.map_or(Ok(ptr::null()), |buffer| stream.pointer(buffer))
    }
}

impl<T: Pod> KernelArgument for Option<&mut DeviceBuffer<T>> {
    type Value = *mut T;

    fn into_value(self, stream: &Stream) -> Result<*mut T> {
        self.map_or(Ok(ptr::null_mut()), |buffer| stream.pointer_mut(buffer))
    }
}

/// All the arguments of a kernel: a tuple of up to 20 [`KernelArgument`]s. The trait is sealed.
pub trait KernelArguments: sealed::Sealed {
    /// The bytes of each parameter.
    #[doc(hidden)]
    const SIZES: &'static [usize];

    /// Calls `launch` with a pointer to each parameter. They live on the stack.
    #[doc(hidden)]
    fn with_pointers(
        self,
        stream: &Stream,
        launch: impl FnOnce(&[*const c_void]) -> Result<()>,
    ) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}
}

/// Implements the trait for a tuple of these types, and for every shorter one.
macro_rules! argument_tuples {
    () => {
        argument_tuples!(@tuple);
    };
    ($first:ident $($rest:ident)*) => {
        argument_tuples!(@tuple $first $($rest)*);
        argument_tuples!($($rest)*);
    };
    (@tuple $($argument:ident)*) => {
        impl<$($argument),*> sealed::Sealed for ($($argument,)*) {}

        impl<$($argument: KernelArgument),*> KernelArguments for ($($argument,)*) {
            const SIZES: &'static [usize] = &[$(size_of::<$argument::Value>()),*];

            #[allow(non_snake_case, unused_variables)]
            fn with_pointers(
                self,
                stream: &Stream,
                launch: impl FnOnce(&[*const c_void]) -> Result<()>,
            ) -> Result<()> {
                let ($($argument,)*) = self;
                $(let $argument = $argument.into_value(stream)?;)*
                launch(&[$(ptr::from_ref(&$argument).cast()),*])
            }
        }
    };
}
argument_tuples!(A B C D E F G H I J K L M N O P Q R S T);
