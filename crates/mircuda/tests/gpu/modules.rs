use mircuda::{
    CompileOptions, DeviceBuffer, KernelImage, KernelPath, KernelSource, Module, Result,
    cuda_export,
};

use crate::rig::{ONE_THREAD, Rig, SOURCE, Store, StoreParams, assert_refused};

cuda_export!(
    Answer = "answer"(output: &mut DeviceBuffer<u32>);
    NarrowStore = "store"(value: u32);
);

/// PTX of a version, whose kernel `answer` stores a number.
macro_rules! ptx {
    ($version:literal, $answer:literal) => {
        Some(
            concat!(
                ".version ",
                $version,
                "\n.target sm_80\n.address_size 64
                .visible .entry answer(.param .u64 output) {
                    .reg .u64 %address;
                    ld.param.u64 %address, [output];
                    st.u32 [%address], ",
                $answer,
                ";\nret;\n}\n"
            )
            .as_bytes(),
        )
    };
}

fn answer(rig: &Rig, module: &Module) -> Result<u32> {
    let mut output = rig.zeros(1)?;
    // SAFETY: it stores one word.
    unsafe { module.kernel::<Answer>()?.launch(&rig.stream, ONE_THREAD, (&mut output,)) }?;
    Ok(rig.stream.read(&output)?[0])
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernel_path_picks_the_build() -> Result<()> {
    const BOTH: KernelImage = KernelImage::new("both", ptx!("8.0", 1), ptx!("8.0", 2));
    const PLAIN: KernelImage = KernelImage::new("plain", ptx!("8.0", 3), None);
    Rig::on_each_path(|rig| {
        let expected = if rig.context.kernel_path() == KernelPath::Tuned { 2 } else { 1 };
        assert_eq!(answer(rig, &rig.compiler.load(&BOTH)?)?, expected);
        assert_eq!(answer(rig, &rig.compiler.load(&PLAIN)?)?, 3);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn ptx_that_is_too_new_names_both_versions() -> Result<()> {
    Rig::on_each_path(|rig| {
        let refusal = rig.compiler.load(&KernelImage::new("future", ptx!("19.9", 1), None));
        let driver = format!("the driver supports CUDA {}", rig.context.device().driver_version);
        for words in ["future", "19.9", &driver] {
            assert_refused(refusal.clone(), words);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_symbol_or_signature_is_refused() -> Result<()> {
    Rig::on_each_path(|rig| {
        assert_refused(rig.kernel::<Answer>(), "kernel answer: kernels.cu has no");
        assert_refused(rig.kernel::<NarrowStore>(), "parameter 0 has 16 bytes, but 4 are declared");
        assert_refused(rig.module.kernel_named::<Store>("crash"), "0 parameters, but 1");
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn each_set_of_options_has_its_own_module() -> Result<()> {
    Rig::on_each_path(|rig| {
        let mut output = rig.pool.allocate::<u64>(&rig.stream, 1)?;
        for constant in [5, 6, 5] {
            let options = CompileOptions::default().with_define("CONSTANT", constant);
            let module = rig.compiler.compile(SOURCE, &options)?;
            let kernel = module.kernel_named::<Store>("store_constant")?;
            let params = StoreParams { target: rig.stream.pointer_mut(&mut output)?, value: 0 };
            // SAFETY: it stores one word.
            unsafe { kernel.launch(&rig.stream, ONE_THREAD, (params,)) }?;
            assert_eq!(rig.stream.read(&output)?, [constant]);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_source_saved_on_windows_compiles() -> Result<()> {
    const TEXT: &str = "\u{feff}#define ANSWER \\\r\n 42\r\n\
        extern \"C\" __global__ void answer(unsigned* output) { *output = ANSWER; }\r\n";
    Rig::on_each_path(|rig| {
        let source = KernelSource::new("windows.cu", TEXT);
        assert_eq!(answer(rig, &rig.compiler.compile(source, &CompileOptions::default())?)?, 42);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_compile_error_carries_the_log() -> Result<()> {
    Rig::on_each_path(|rig| {
        let source = KernelSource::new("broken.cu", "__global__ void f() { undeclared(); }");
        let refusal = rig.compiler.compile(source, &CompileOptions::default());
        assert_refused(refusal.clone(), "broken.cu(1)");
        assert_refused(refusal, "undeclared");
        Ok(())
    })
}
