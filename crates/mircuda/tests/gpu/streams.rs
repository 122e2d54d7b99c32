use std::time::Duration;

use mircuda::{Event, PinnedBuffer, Result, Stream};

use crate::rig::{Rig, assert_refused};

#[test]
#[ignore = "needs a GPU"]
fn pinned_access_waits_for_the_copy_in_flight() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (mut device, mut pinned) = (rig.zeros(3)?, PinnedBuffer::new(&rig.context, 3)?);
        assert_eq!(pinned.as_slice()?, [0, 0, 0]);
        pinned.copy_from_slice(&[1, 2, 3])?;
        rig.stall(&rig.stream)?;
        rig.stream.copy_to_device(&mut pinned, &mut device)?;
        pinned.as_mut_slice()?.fill(9);

        rig.stall(&rig.stream)?;
        let copied = rig.stream.copy_to_host(&device, &mut pinned)?;
        assert_eq!(pinned.as_slice()?, [1, 2, 3]);
        assert!(copied.is_done()?);
        assert_refused(rig.stream.record(&copied), "cannot be recorded again");

        pinned.copy_from_slice(&[4, 5, 6])?;
        rig.stall(&rig.stream)?;
        rig.stream.copy_to_device(&mut pinned, &mut device)?;
        drop(pinned);
        assert_eq!(rig.stream.read(&device)?, [4, 5, 6]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn copies_of_one_pinned_buffer_keep_their_order_across_streams() -> Result<()> {
    Rig::on_each_path(|rig| {
        let other = Stream::new(&rig.context)?;
        let (from, mut to) = (rig.upload(&[5])?, rig.pool.allocate(&other, 1)?);
        let mut pinned = PinnedBuffer::new(&rig.context, 1)?;
        rig.stall(&rig.stream)?;
        rig.stream.copy_to_host(&from, &mut pinned)?;
        other.copy_to_device(&mut pinned, &mut to)?;
        assert_eq!(other.read(&to)?, [5]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn partial_copies_leave_the_rest() -> Result<()> {
    Rig::on_each_path(|rig| {
        let stream = &rig.stream;
        let (mut device, mut pinned) = (rig.upload(&[7; 5])?, PinnedBuffer::new(&rig.context, 3)?);
        pinned.copy_from_slice(&[1, 2, 3])?;
        stream.copy_prefix_to_device(&mut pinned, &mut device, 2)?;
        stream.copy(&device.view(..1)?, &mut device.view(4..)?)?;
        stream.zero(&mut device.view(3..4)?)?;
        assert_eq!(stream.read(&device)?, [1, 2, 7, 0, 1]);
        stream.copy_prefix_to_host(&device.view(2..)?, &mut pinned, 2)?.synchronize()?;
        assert_eq!(pinned.as_slice()?, [7, 0, 3]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_of_the_wrong_size_is_refused() -> Result<()> {
    Rig::on_each_path(|rig| {
        let stream = &rig.stream;
        let (mut four, mut three) = (rig.zeros(4)?, PinnedBuffer::new(&rig.context, 3)?);
        assert_refused(stream.copy_to_device(&mut three, &mut four), "has 4 elements, but 3");
        assert_refused(stream.copy_to_host(&four, &mut three), "has 3 elements, but 4");
        assert_refused(stream.copy_prefix_to_device(&mut three, &mut four, 4), "buffer of 3");
        assert_refused(stream.copy_prefix_to_host(&four.view(..2)?, &mut three, 3), "buffer of 2");
        assert_refused(stream.write(&[1], &mut four), "has 4 elements, but 1");
        assert_refused(stream.copy(&rig.zeros(2)?, &mut four), "has 4 elements, but 2");
        assert_refused(stream.copy(&four.view(..3)?, &mut four.view(1..)?), "overlap");
        assert_refused(three.copy_from_slice(&[1]), "has 1 elements, but 3");
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_event_orders_two_streams() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (other, event) = (Stream::new(&rig.context)?, Event::new(&rig.context)?);
        let (input, mut output) = (rig.upload(&[1])?, rig.zeros(1)?);
        assert!(event.is_done()?);
        assert_eq!(other.read(&output)?, [0]);
        rig.stall(&rig.stream)?;
        rig.add(&rig.stream, &input, &mut output, 1)?;
        rig.stream.record(&event)?;
        other.wait(&event)?;
        assert_eq!(other.read(&output)?, [2]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn only_timed_events_measure() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (start, end) = (Event::timed(&rig.context)?, Event::timed(&rig.context)?);
        rig.stream.record(&start)?;
        rig.stall(&rig.stream)?;
        rig.stream.record(&end)?;
        assert!(end.elapsed_since(&start)? > Duration::ZERO);
        assert_refused(end.elapsed_since(&Event::new(&rig.context)?), "Event::timed");
        Ok(())
    })
}
