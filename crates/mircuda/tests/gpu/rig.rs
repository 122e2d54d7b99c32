//! What the tests share.

use std::fmt::Debug;
use std::process::Command;
use std::{env, thread};

use mircuda::{
    CompileOptions, Compiler, Context, DeviceBuffer, KernelPath, KernelSignature, KernelSource,
    KernelValue, LaunchConfig, MemoryPool, Module, Result, Stream, TypedKernel, cuda_export,
    cuda_kernel_file,
};

pub const SOURCE: KernelSource = cuda_kernel_file!("kernels.cu");
pub const ONE_THREAD: LaunchConfig = threads(1, 1);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct StoreParams {
    pub target: *mut u64,
    pub value: u64,
}

// SAFETY: it mirrors `Store` in kernels.cu.
unsafe impl KernelValue for StoreParams {}

cuda_export!(
    Stall = "stall"(milliseconds: u32);
    pub Store = "store"(params: StoreParams);
    pub Add = "add"(
        input: &DeviceBuffer<u32>,
        extra: Option<&DeviceBuffer<u32>>,
        output: &mut DeviceBuffer<u32>,
        amount: u32,
        len: u32,
    );
);

pub const fn threads(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid: (blocks, 1, 1), block: (threads, 1, 1), shared_memory_bytes: 0 }
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

/// Runs the calling test again, alone in a new process, and `body` there.
pub fn in_own_process(variables: &[(&str, &str)], body: fn() -> Result<()>) -> Result<()> {
    const MARK: &str = "MIRCUDA_TEST_CHILD";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .env(MARK, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(report.contains(" 1 passed"), "{report}{}", String::from_utf8_lossy(&child.stderr));
    assert!(child.status.success(), "{}", child.status);
    Ok(())
}

pub struct Rig {
    pub context: Context,
    pub stream: Stream,
    pub pool: MemoryPool,
    pub compiler: Compiler,
    pub module: Module,
    // Loading a kernel may wait for the device, which would undo a stall.
    stall: TypedKernel<Stall>,
    add: TypedKernel<Add>,
}

impl Rig {
    pub fn new(path: KernelPath) -> Result<Self> {
        let context = Context::with_kernels(0, path)?;
        let compiler = Compiler::new(&context)?;
        let module = compiler.compile(SOURCE, &CompileOptions::default())?;
        let (stream, pool) = (Stream::new(&context)?, MemoryPool::new(&context)?);
        let (stall, add) = (module.kernel()?, module.kernel()?);
        Ok(Self { context, stream, pool, compiler, module, stall, add })
    }

    /// Runs `test` on each kernel path, and then checks that the library is still usable.
    pub fn on_each_path(test: impl Fn(&Self) -> Result<()>) -> Result<()> {
        KernelPath::ALL.into_iter().try_for_each(|path| {
            let rig = Self::new(path)?;
            test(&rig)?;
            let mut output = rig.zeros(2)?;
            rig.add(&rig.stream, &rig.upload(&[1, 2])?, &mut output, 10)?;
            assert_eq!(rig.stream.read(&output)?, [11, 12]);
            Ok(())
        })
    }

    pub fn kernel<S: KernelSignature>(&self) -> Result<TypedKernel<S>> {
        self.module.kernel()
    }

    pub fn upload(&self, values: &[u32]) -> Result<DeviceBuffer<u32>> {
        self.pool.upload(&self.stream, values)
    }

    pub fn zeros(&self, len: usize) -> Result<DeviceBuffer<u32>> {
        self.pool.allocate(&self.stream, len)
    }

    /// Holds `stream` up for long enough that the host, and other streams, get ahead of it.
    pub fn stall(&self, stream: &Stream) -> Result<()> {
        // SAFETY: it touches no memory.
        unsafe { self.stall.launch(stream, ONE_THREAD, (20,)) }
    }

    /// `output = input + amount`.
    pub fn add(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<u32>,
        output: &mut DeviceBuffer<u32>,
        amount: u32,
    ) -> Result<()> {
        assert_eq!(input.len(), output.len());
        let len = input.len() as u32;
        let config = threads(len.div_ceil(128), 128);
        // SAFETY: both buffers have `len` elements.
        unsafe { self.add.launch(stream, config, (input, None, output, amount, len)) }
    }

    /// Reports `index` through the fault flag, as a kernel that met it would.
    pub fn raise_fault(&self, kind: u64, index: u64) -> Result<()> {
        let params = StoreParams { target: self.context.fault_flag(), value: kind << 32 | index };
        // SAFETY: the flag is one word.
        unsafe { self.kernel::<Store>()?.launch(&self.stream, ONE_THREAD, (params,)) }
    }
}
