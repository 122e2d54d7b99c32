use std::{fs, thread};

use mircuda::{
    Context, DenseMatmulPlan, DenseMatmulSpec, Error, Event, FaultKind, KernelPath, PinnedBuffer,
    REQUIRED_CUDA, Result, Stream, bf16, cuda_export,
};

use crate::rig::{ONE_THREAD, Rig, assert_refused, in_own_process};

cuda_export!(Crash = "crash"());

#[test]
#[ignore = "needs a GPU"]
fn the_machine_is_described() -> Result<()> {
    let context = Context::new(0)?;
    let device = context.device();
    assert_eq!(&mircuda::devices()?[0], device);
    assert_eq!(mircuda::driver_version()?, device.driver_version);
    assert!(device.driver_version >= REQUIRED_CUDA);
    assert!(!device.name.is_empty() && device.multiprocessors > 0);
    assert!(device.shared_memory_per_block >= 96 << 10);
    assert!((1..=device.total_memory).contains(&context.free_memory()?));
    assert_eq!(context.kernel_path() == KernelPath::Tuned, device.compute_capability == (9, 0));
    assert!(mircuda::cublaslt_version()?.major >= 12 && mircuda::nvrtc_version()?.major >= 12);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_absent_device_is_refused() -> Result<()> {
    let count = mircuda::devices()?.len();
    assert_eq!(Context::new(count), Err(Error::NoSuchDevice { ordinal: count, count }));
    Context::new(0).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn a_driver_that_sees_no_device_says_so() -> Result<()> {
    in_own_process(&[("CUDA_VISIBLE_DEVICES", "")], || {
        assert_eq!(mircuda::devices()?, []);
        assert_eq!(Context::new(0), Err(Error::NoSuchDevice { ordinal: 0, count: 0 }));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn optional_libraries_load_only_when_asked_for() -> Result<()> {
    in_own_process(&[], || {
        let loaded = |library| fs::read_to_string("/proc/self/maps").unwrap().contains(library);
        let context = Context::with_kernels(0, KernelPath::Portable)?;
        let spec = DenseMatmulSpec::new(8, 8, 8)?;
        DenseMatmulPlan::<bf16, f32>::new(&context, &Stream::new(&context)?, spec)?;
        assert!(!loaded("libcublasLt") && !loaded("libnvrtc"));
        mircuda::nvrtc_version()?;
        assert!(loaded("libnvrtc"));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_crash_poisons_the_device_and_drops_stay_quiet() -> Result<()> {
    in_own_process(&[], || {
        let rig = Rig::new(KernelPath::Tuned)?;
        let (mut buffer, mut pinned) = (rig.zeros(4)?, PinnedBuffer::new(&rig.context, 4)?);
        let graph = rig.stream.capture(|stream| stream.copy_to_device(&mut pinned, &mut buffer))?;
        // SAFETY: it touches no memory.
        unsafe { rig.kernel::<Crash>()?.launch(&rig.stream, ONE_THREAD, ()) }?;
        let error = rig.stream.synchronize().unwrap_err();
        assert!(matches!(error, Error::Poisoned { .. }), "{error}");
        assert_eq!(graph.launch(&rig.stream).unwrap_err(), error);
        assert_eq!(rig.zeros(4).unwrap_err(), error);
        assert!(Context::new(0).is_err());
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn every_read_back_returns_a_fault_once() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (stream, buffer) = (&rig.stream, rig.zeros(1)?);
        let (event, mut pinned) = (Event::new(&rig.context)?, PinnedBuffer::new(&rig.context, 1)?);

        rig.raise_fault(1, 50_000)?;
        let token = Error::Fault { kind: FaultKind::Token, index: 50_000 };
        assert_eq!(stream.synchronize(), Err(token));

        rig.raise_fault(2, 0)?;
        assert_refused(stream.read(&buffer), "page 0");

        rig.raise_fault(3, 8)?;
        stream.record(&event)?;
        assert_refused(event.synchronize(), "expert 8");

        rig.raise_fault(4, 9)?;
        stream.copy_to_host(&buffer, &mut pinned)?;
        pinned.as_mut_slice()?;
        assert_refused(pinned.as_slice(), "(kind 4) index 9");
        stream.synchronize()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn another_contexts_objects_are_refused() -> Result<()> {
    Rig::on_each_path(|rig| {
        let other = Rig::new(KernelPath::Portable)?;
        let (stream, mut ours, mut theirs) = (&rig.stream, rig.zeros(1)?, other.zeros(1)?);
        let mut pinned = PinnedBuffer::new(&other.context, 1)?;
        let graph = other.stream.capture(|stream| stream.zero(&mut theirs))?;
        assert_refused(stream.read(&theirs), "the buffer belongs to another context");
        assert_refused(stream.copy_to_device(&mut pinned, &mut ours), "the pinned buffer belongs");
        assert_refused(stream.record(&Event::new(&other.context)?), "the event belongs");
        assert_refused(other.pool.allocate::<u8>(stream, 1), "the stream belongs");
        assert_refused(other.stall(stream), "the kernel belongs");
        assert_refused(graph.launch(stream), "the graph belongs");
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_new_thread_needs_no_setup() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (stream, buffer) = (rig.stream.clone(), rig.upload(&[4, 5])?);
        assert_eq!(thread::spawn(move || stream.read(&buffer)).join().unwrap()?, [4, 5]);
        assert_eq!(rig.pool.used_bytes(), 0);
        Ok(())
    })
}
