//! What holds on any machine, with or without a driver.

use mircuda::{
    Compiler, Context, DenseMatmulPlan, DeviceBuffer, Error, Event, Graph, KernelArguments,
    KernelSignature, MemoryPool, Module, PinnedBuffer, Stream, TensorMap, TypedKernel, bf16,
    cuda_export,
};

cuda_export!(
    /// One parameter of each kind.
    pub(crate) Everything = "everything"(
        input: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<f32>,
        bias: Option<&DeviceBuffer<bf16>>,
        sums: Option<&mut DeviceBuffer<f32>>,
        rows: u32,
        flag: *mut u64,
        map: TensorMap,
    );
    Nothing = "nothing"();
);

#[test]
fn a_signature_knows_its_symbol_and_parameters() {
    assert_eq!(Everything::SYMBOL, "everything");
    assert_eq!(<Everything as KernelSignature>::Arguments::SIZES, [8, 8, 8, 8, 4, 8, 128]);
    assert!(<Nothing as KernelSignature>::Arguments::SIZES.is_empty());
}

#[test]
fn an_absent_gpu_or_driver_is_an_error() {
    let error = Context::new(usize::MAX).unwrap_err();
    let expected = match &error {
        Error::NoDriver { .. } => "libcuda.so.1",
        Error::DriverTooOld { .. } => "580",
        _ => "there is no GPU",
    };
    assert!(error.to_string().contains(expected), "{error}");
}

#[test]
fn an_optional_library_gives_a_version_or_names_its_files() {
    for (version, file) in [
        (mircuda::cublaslt_version(), "libcublasLt.so.13"),
        (mircuda::nvrtc_version(), "libnvrtc.so.13"),
        (mircuda::cupti_version(), "libcupti.so.13"),
    ] {
        match version {
            Ok(version) => assert!((12..=13).contains(&version.major), "{version}"),
            Err(error) => assert!(error.to_string().contains(file), "{error}"),
        }
    }
}

const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Context, Stream, Event, Graph, Error)>();
    crosses_threads::<(MemoryPool, DeviceBuffer<bf16>, PinnedBuffer<bf16>)>();
    crosses_threads::<(Compiler, Module, TypedKernel<Everything>, DenseMatmulPlan<bf16, f32>)>();
};
