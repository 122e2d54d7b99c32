use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use mircuda::{Error, Event, KernelPath, PinnedBuffer, Result, Stream};

use crate::rig::{Rig, assert_refused};

const LEN: usize = 1 << 16;

#[test]
#[ignore = "needs a GPU"]
fn a_replay_sees_new_contents_and_pinned_buffers_wait_for_it() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (mut input, mut output) = (rig.zeros(2)?, rig.zeros(2)?);
        let mut sent = PinnedBuffer::new(&rig.context, 2)?;
        let mut received = PinnedBuffer::new(&rig.context, 2)?;
        let graph = rig.stream.capture(|stream| {
            rig.stall(stream)?;
            stream.copy_to_device(&mut sent, &mut input)?;
            rig.add(&rig.stream.clone(), &input, &mut output, 10)?;
            stream.copy_to_host(&output, &mut received).map(drop)
        })?;
        assert_eq!(rig.stream.read(&output)?, [0, 0], "a capture runs nothing");

        for (step, stream) in [(1, &rig.stream), (2, &Stream::new(&rig.context)?)] {
            sent.copy_from_slice(&[step, 2 * step])?;
            graph.launch(stream)?;
            sent.copy_from_slice(&[0, 0])?;
            assert_eq!(received.to_vec()?, [10 + step, 10 + 2 * step]);
        }
        assert_refused(received.as_slice(), "a graph copies this pinned buffer");
        assert_refused(sent.as_mut_slice(), "a graph copies this pinned buffer");
        drop(graph);
        assert_eq!(received.as_slice()?, [12, 14]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_owns_the_buffers_that_it_recorded() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (mut scratch, mut output) = (rig.zeros(LEN)?, rig.zeros(LEN)?);
        let mut pinned = PinnedBuffer::new(&rig.context, LEN)?;
        pinned.as_mut_slice()?.fill(7);
        let graph = rig.stream.capture(|stream| {
            stream.copy_to_device(&mut pinned, &mut scratch)?;
            rig.add(stream, &scratch, &mut output, 1)
        })?;
        drop((scratch, pinned));
        assert_eq!(rig.pool.used_bytes(), 8 * LEN);

        let _newer_pinned = PinnedBuffer::<u32>::new(&rig.context, LEN)?;
        let newer = [rig.zeros(LEN)?, rig.zeros(64 * LEN)?];
        graph.launch(&rig.stream)?;
        assert_eq!(rig.stream.read(&output)?, vec![8; LEN]);
        for buffer in newer {
            assert_eq!(rig.stream.read(&buffer.view(..LEN)?)?, vec![0; LEN]);
        }
        drop(graph);
        assert_eq!(rig.pool.used_bytes(), 4 * LEN);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_running_graph_and_its_buffers_may_be_dropped() -> Result<()> {
    Rig::on_each_path(|rig| {
        let other = Stream::new(&rig.context)?;
        let (input, mut output) = (rig.upload(&vec![7; LEN])?, rig.zeros(LEN)?);
        let graph = rig.stream.capture(|stream| {
            rig.stall(stream)?;
            rig.add(stream, &input, &mut output, 1)
        })?;
        graph.launch(&other)?;
        drop((graph, input));
        let _takes_any_freed_memory = rig.zeros(LEN)?;
        assert_eq!(other.read(&output)?, vec![8; LEN]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn everything_may_be_dropped_while_work_runs() -> Result<()> {
    Rig::on_each_path(|survivor| {
        let rig = Rig::new(KernelPath::Portable)?;
        let (input, mut output) = (rig.zeros(LEN)?, rig.zeros(LEN)?);
        let graph = rig.stream.capture(|stream| {
            rig.stall(stream)?;
            rig.raise_fault(1, 1)?;
            rig.add(stream, &input, &mut output, 1)
        })?;
        graph.launch(&rig.stream)?;
        drop((rig, input, output, graph));
        assert_eq!(survivor.stream.synchronize(), Ok(()));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn capture_refuses_what_it_cannot_replay_and_goes_on() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (input, mut output, doomed) = (rig.upload(&[1])?, rig.zeros(1)?, rig.zeros(1)?);
        let (event, pinned) =
            (Event::new(&rig.context)?, PinnedBuffer::<u8>::new(&rig.context, 1)?);
        let earlier = rig.stream.capture(|stream| stream.zero(&mut output))?;
        let graph = rig.stream.capture(|stream| {
            for refusal in [
                rig.zeros(1).map(drop),
                rig.pool.trim_to(0),
                PinnedBuffer::<u8>::new(&rig.context, 1).map(drop),
                pinned.as_slice().map(drop),
                stream.synchronize(),
                stream.read(&input).map(drop),
                stream.write(&[1], &mut output),
                stream.record(&event),
                stream.wait(&event),
                event.synchronize(),
                earlier.launch(stream),
                stream.capture(|_| Ok(())).map(drop),
            ] {
                assert_refused(refusal, "while a graph is being captured");
            }
            drop((doomed, pinned, earlier));
            rig.add(stream, &input, &mut output, 1)
        })?;
        graph.launch(&rig.stream)?;
        assert_eq!(rig.stream.read(&output)?, [2]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_error_or_a_panic_discards_the_capture() -> Result<()> {
    Rig::on_each_path(|rig| {
        let mut buffer = rig.upload(&[5])?;
        let failed = rig.stream.capture(|stream| {
            stream.zero(&mut buffer)?;
            Err(Box::<dyn std::error::Error>::from("the caller's own"))
        });
        assert_eq!(failed.unwrap_err().to_string(), "the caller's own");

        let panicked = catch_unwind(AssertUnwindSafe(|| {
            rig.stream.capture::<Error>(|stream| {
                stream.zero(&mut buffer)?;
                panic!("inside a capture")
            })
        }));
        assert!(panicked.is_err());

        assert_eq!(rig.stream.read(&buffer)?, [5]);
        rig.stream.capture(|stream| stream.zero(&mut buffer))?.launch(&rig.stream)?;
        assert_eq!(rig.stream.read(&buffer)?, [0]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn another_threads_work_stays_out_of_the_graph() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (input, mut ours, mut theirs) = (rig.upload(&[1])?, rig.zeros(1)?, rig.zeros(1)?);
        let graph = rig.stream.capture(|stream| {
            let neighbour = || {
                rig.add(stream, &rig.upload(&[5])?, &mut theirs, 1)?;
                stream.read(&theirs)
            };
            assert_eq!(thread::scope(|scope| scope.spawn(neighbour).join()).unwrap()?, [6]);
            rig.add(stream, &input, &mut ours, 1)
        })?;
        rig.stream.zero(&mut theirs)?;
        graph.launch(&rig.stream)?;
        assert_eq!((rig.stream.read(&ours)?, rig.stream.read(&theirs)?), (vec![2], vec![0]));
        Ok(())
    })
}
