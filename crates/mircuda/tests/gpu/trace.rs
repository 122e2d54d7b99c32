use std::thread;
use std::time::Duration;

use mircuda::{Error, Result, Stream, kernel_launches, trace_kernels};

use crate::rig::{Rig, assert_refused, in_own_process};

// CUPTI attaches to the whole process, so it is kept away from the other tests.
#[test]
#[ignore = "needs a GPU"]
fn a_trace_lists_this_threads_kernels_in_launch_order() -> Result<()> {
    in_own_process(&[], || {
        Rig::on_each_path(|rig| {
            a_failed_trace_leaves_nothing(rig)?;
            graphs_are_traced_and_other_threads_are_not(rig)
        })
    })
}

fn a_failed_trace_leaves_nothing(rig: &Rig) -> Result<()> {
    let nothing = || trace_kernels(&rig.stream, || Ok::<_, Error>(()));
    let nested = trace_kernels(&rig.stream, || {
        rig.stall(&rig.stream)?;
        nothing().map(drop)
    });
    assert_refused(nested, "already tracing");
    assert_eq!(nothing()?, []);
    Ok(())
}

fn graphs_are_traced_and_other_threads_are_not(rig: &Rig) -> Result<()> {
    let (input, mut output) = (rig.zeros(2)?, rig.zeros(2)?);
    let launches = kernel_launches();
    let graph = rig.stream.capture(|stream| {
        rig.stall(stream)?;
        rig.add(stream, &input, &mut output, 1)
    })?;
    let elsewhere = || {
        let stream = Stream::new(&rig.context)?;
        rig.stall(&stream)?;
        stream.synchronize()
    };
    let spans = trace_kernels(&rig.stream, || {
        rig.add(&rig.stream, &input, &mut output, 1)?;
        thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
        graph.launch(&rig.stream)
    })?;

    assert_eq!(kernel_launches() - launches, 3);
    assert_eq!(Vec::from_iter(spans.iter().map(|span| &*span.name)), ["add", "stall", "add"]);
    assert_eq!(spans[0].start, Duration::ZERO);
    assert!(spans.iter().flat_map(|span| [span.start, span.end]).is_sorted(), "{spans:?}");
    assert!(spans[1].end > spans[1].start, "{spans:?}");
    Ok(())
}
