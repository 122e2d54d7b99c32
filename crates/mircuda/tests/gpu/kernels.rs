use mircuda::{DeviceBuffer, LaunchConfig, Result, Stream, Swizzle, TensorMap, cuda_export};

use crate::rig::{Add, ONE_THREAD, Rig, assert_refused, threads};

cuda_export!(
    ThroughShared = "through_shared"(output: &mut DeviceBuffer<u32>, words: u32);
    CountLate = "count_late"(counter: &mut DeviceBuffer<u32>);
    ClusterRanks = "cluster_ranks"(ranks: &mut DeviceBuffer<u32>);
    LoadBox = "load_box"(map: TensorMap, output: &mut DeviceBuffer<u32>, column: u32, row: u32);
);

/// What `work` leaves in `len` zeroed words, which must be the same run directly and as a graph.
fn result_of(
    rig: &Rig,
    len: usize,
    work: impl Fn(&Stream, &mut DeviceBuffer<u32>) -> Result<()>,
) -> Result<Vec<u32>> {
    let (mut direct, mut replayed) = (rig.zeros(len)?, rig.zeros(len)?);
    work(&rig.stream, &mut direct)?;
    rig.stream.capture(|stream| work(stream, &mut replayed))?.launch(&rig.stream)?;
    let result = rig.stream.read(&direct)?;
    assert_eq!(rig.stream.read(&replayed)?, result);
    Ok(result)
}

#[test]
#[ignore = "needs a GPU"]
fn an_absent_buffer_is_a_null_pointer() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (add, input) = (rig.kernel::<Add>()?, rig.upload(&[1, 2])?);
        for (extra, expected) in [(None, [11, 12]), (Some(&input), [12, 14])] {
            // SAFETY: every buffer has two elements.
            let result = result_of(rig, 2, |stream, output| unsafe {
                add.launch(stream, threads(1, 32), (&input, extra, output, 10, 2))
            });
            assert_eq!(result?, expected);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_may_take_all_shared_memory_and_no_more() -> Result<()> {
    Rig::on_each_path(|rig| {
        let kernel = rig.kernel::<ThroughShared>()?.prefer_shared_memory()?;
        let run = |bytes: u32| {
            let config = LaunchConfig { shared_memory_bytes: bytes, ..threads(1, 2) };
            // SAFETY: it stays inside that shared memory, and stores one word.
            result_of(rig, 1, |on, output| unsafe {
                kernel.launch(on, config, (output, bytes / 4))
            })
        };
        let most = rig.context.device().shared_memory_per_block as u32;
        assert_eq!(run(most)?, [most / 4]);
        assert_refused(run(most + 4), &format!("kernel through_shared: {} bytes", most + 4));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn dependent_launches_see_each_others_results() -> Result<()> {
    Rig::on_each_path(|rig| {
        let kernel = rig.kernel::<CountLate>()?.with_dependent_launch();
        let count = result_of(rig, 1, |stream, counter| {
            stream.zero(counter)?;
            // SAFETY: it touches one word, after its wait.
            (0..8).try_for_each(|_| unsafe { kernel.launch(stream, ONE_THREAD, (counter,)) })
        });
        assert_eq!(count?, [8]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn clusters_group_blocks() -> Result<()> {
    Rig::on_each_path(|rig| {
        let kernel = rig.kernel::<ClusterRanks>()?.with_cluster((4, 1, 1)).with_dependent_launch();
        let run = |blocks: u32| {
            // SAFETY: there is a word for each block.
            result_of(rig, blocks as usize, |stream, ranks| unsafe {
                kernel.launch(stream, threads(blocks, 1), (ranks,))
            })
        };
        assert_eq!(run(8)?, [0, 1, 2, 3, 0, 1, 2, 3]);
        assert_refused(run(6), "no multiple of the cluster");
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_map_loads_a_box_with_zeros_outside() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (kernel, matrix) = (rig.kernel::<LoadBox>()?, rig.upload(&Vec::from_iter(0..24))?);
        let map = |stream: &Stream, matrix: &DeviceBuffer<u32>, rows| {
            TensorMap::tiled(stream, matrix, [6, rows], 8, [4, 3], Swizzle::None)
        };
        // SAFETY: the box has twelve words.
        let corner = result_of(rig, 12, |stream, output| unsafe {
            kernel.launch(stream, threads(1, 12), (map(stream, &matrix, 3)?, output, 4, 1))
        });
        assert_eq!(corner?, [12, 13, 0, 0, 20, 21, 0, 0, 0, 0, 0, 0]);
        assert_refused(map(&rig.stream, &matrix, 4), "spans 30 elements, and the buffer has 24");
        assert_refused(map(&rig.stream, &matrix.view(1..)?, 2), "not aligned");
        Ok(())
    })
}
