use std::sync::Arc;

use mircuda::{DeviceBuffer, Error, Event, PinnedBuffer, Result, Stream};

use crate::rig::{Rig, assert_refused};

const LEN: usize = 1 << 16;

#[test]
#[ignore = "needs a GPU"]
fn reused_memory_comes_zeroed_and_aligned() -> Result<()> {
    Rig::on_each_path(|rig| {
        let mut kept = Vec::new();
        for len in [1, 3, 65, 1000, LEN] {
            drop(rig.upload(&vec![u32::MAX; len])?);
            let buffer = rig.zeros(len)?;
            assert!(buffer.is_aligned_to(256));
            assert_eq!(rig.stream.read(&buffer)?, vec![0; len]);
            kept.push(buffer);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn empty_buffers_work_everywhere() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (mut buffer, mut pinned) = (rig.zeros(0)?, PinnedBuffer::new(&rig.context, 0)?);
        rig.stream.copy(&rig.upload(&[])?, &mut buffer)?;
        let graph = rig.stream.capture(|stream| stream.copy_to_device(&mut pinned, &mut buffer))?;
        graph.launch(&rig.stream)?;
        drop(graph);
        rig.stream.copy_to_host(&buffer, &mut pinned)?;
        assert!(buffer.is_empty() && pinned.as_slice()?.is_empty());
        assert!(rig.stream.read(&buffer)?.is_empty());
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn views_and_casts_share_and_keep_the_memory() -> Result<()> {
    Rig::on_each_path(|rig| {
        let whole = rig.upload(&[1, 2, 3, 4, 5, 6])?;
        let (front, mut middle) = (whole.view(..2)?, whole.view(1..)?.view(1..3)?);
        rig.add(&rig.stream, &front, &mut middle, 0x100)?;
        assert_eq!(rig.stream.read(&whole)?, [1, 2, 0x101, 0x102, 5, 6]);
        assert!(whole.overlaps(&middle) && !front.overlaps(&middle));
        assert!(!whole.overlaps(&whole.view(3..3)?));
        assert!(middle.is_aligned_to(8) && !middle.is_aligned_to(16));
        assert_refused(whole.view(4..7), "4..7 is not inside a buffer of 6");
        assert_refused(whole.view(1..3)?.cast::<u64>(), "not aligned");

        let bytes = middle.cast::<u8>()?;
        drop((whole, front, middle));
        let _takes_any_freed_memory = rig.zeros(6)?;
        assert_eq!(rig.stream.read(&bytes)?, [1, 1, 0, 0, 2, 1, 0, 0]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_pool_counts_keeps_and_trims() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (pool, bytes) = (&rig.pool, 64 << 20);
        let buffer = pool.allocate::<u8>(&rig.stream, bytes)?;
        assert_eq!((pool.used_bytes(), pool.peak_bytes()), (bytes, bytes));
        drop(buffer);
        rig.stream.synchronize()?;
        assert_eq!((pool.used_bytes(), pool.peak_bytes()), (0, bytes));
        assert!(pool.reserved_bytes()? >= bytes);
        pool.trim_to(0)?;
        assert_eq!(pool.reserved_bytes()?, 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn too_large_an_allocation_names_the_bytes() -> Result<()> {
    Rig::on_each_path(|rig| {
        let len = rig.context.device().total_memory;
        let error = rig.zeros(len).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { free, .. } if free < len), "{error}");
        assert!(error.to_string().contains(&format!("{} bytes are needed", 4 * len)), "{error}");
        assert_refused(rig.zeros(usize::MAX), "overflow");
        assert_refused(PinnedBuffer::<u32>::new(&rig.context, usize::MAX), "overflow");
        assert_eq!(rig.pool.used_bytes(), 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_view_reaches_past_32_bit_offsets() -> Result<()> {
    Rig::on_each_path(|rig| {
        let far = 1 << 30;
        let buffer = rig.zeros(far + 2)?;
        rig.add(&rig.stream, &rig.upload(&[1, 2])?, &mut buffer.view(far..)?, 1)?;
        assert_eq!(rig.stream.read(&buffer.view(far - 1..)?)?, [0, 2, 3]);
        assert_eq!(rig.stream.read(&buffer.view(..2)?)?, [0, 0]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn freeing_waits_for_a_use_on_another_stream() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (input, mut output) = (rig.upload(&vec![7; LEN])?, rig.zeros(LEN)?);
        let other = Stream::new(&rig.context)?;
        rig.stall(&other)?;
        rig.add(&other, &input, &mut output, 1)?;
        drop(input);
        let _takes_any_freed_memory = rig.zeros(LEN)?;
        assert_eq!(other.read(&output)?, vec![8; LEN]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn another_stream_waits_for_allocating_and_zeroing() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (first, second) = (&rig.stream, &Stream::new(&rig.context)?);
        let sevens = rig.upload(&vec![7; LEN])?;
        rig.stall(first)?;
        let mut buffer = rig.zeros(LEN)?;
        second.write(&vec![1; LEN], &mut buffer)?;
        assert_eq!(first.read(&buffer)?, vec![1; LEN]);

        for (zeroing, using) in [(first, second), (second, first)] {
            rig.stall(zeroing)?;
            zeroing.zero(&mut buffer)?;
            rig.add(using, &sevens, &mut buffer, 1)?;
            zeroing.synchronize()?;
            assert_eq!(using.read(&buffer)?, vec![8; LEN]);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_outlives_the_streams_that_used_it() -> Result<()> {
    Rig::on_each_path(|rig| {
        let buffer = rig.pool.upload(&Stream::new(&rig.context)?, &[3_u32])?;
        for _ in 0..4 {
            assert_eq!(Stream::new(&rig.context)?.read(&buffer)?, [3]);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn foreign_memory_is_let_go_only_after_its_last_use() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (mut memory, owner) = (rig.zeros(2)?, Arc::new(()));
        let pointer = rig.stream.pointer_mut(&mut memory)?;
        // SAFETY: `memory` has two elements, and outlives the wrapper.
        let whole = unsafe { DeviceBuffer::from_raw_parts(&rig.stream, pointer, 2, owner.clone()) };
        let (input, mut part) = (rig.upload(&[5])?, whole?.view(1..)?);
        let (other, done) = (Stream::new(&rig.context)?, Event::new(&rig.context)?);
        rig.stall(&other)?;
        rig.add(&other, &input, &mut part, 1)?;
        other.record(&done)?;
        assert_eq!(Arc::strong_count(&owner), 2);

        drop(part);
        assert!(done.is_done()? && Arc::strong_count(&owner) == 1);
        assert_eq!(rig.stream.read(&memory)?, [0, 6]);
        assert_refused(other.capture(|stream| stream.raw_handle().map(drop)), "lending");
        Ok(())
    })
}
