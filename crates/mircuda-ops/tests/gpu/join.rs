use mircuda::bf16;
use mircuda_ops::{BranchOutput, DealOperands, Dealer, JoinOperands, NormedOutput, ResidualJoin};

use crate::support::{
    BF16_ROUNDING, HostNorm, assert_close, assert_refused, gpus, random, rounded,
};

fn sum(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(&left, &right)| rounded(left) + rounded(right)).collect()
}

/// At the last two widths, a thread has more than one chunk.
#[test]
#[ignore = "needs a GPU"]
fn a_branch_of_one_part_or_two_joins_the_stream() {
    let shapes = [(1, 2816, 0), (70, 8, 0), (5, 576, 3), (3, 5377, 0), (2, 12_288, 0)];
    for (gpu, (rows, features, misalignment)) in
        gpus().flat_map(|gpu| shapes.map(|shape| (gpu.clone(), shape)))
    {
        let join = ResidualJoin::compile(&gpu.compiler).unwrap();
        let hosts = [1, 2, 3, 4].map(|seed| HostNorm::new(seed, features));
        let [left_norm, right_norm, norm, next] = &hosts.each_ref().map(|host| host.upload(&gpu));
        let [left, right, old] = [(5, 300.0), (6, 0.1), (7, 1.0)]
            .map(|(seed, size)| random(seed, rows * features, size));
        let inputs = [&left, &right].map(|values| gpu.guarded_at(values, misalignment).buffer);
        let both = sum(&hosts[0].apply(&left), &hosts[1].apply(&right));
        for (branch, values) in [
            (BranchOutput::Single(&inputs[0]), left),
            (
                BranchOutput::NormedSum([(&inputs[0], left_norm), (&inputs[1], right_norm)]),
                both.into_iter().map(rounded).collect(),
            ),
        ] {
            let (mut residual, mut normed) =
                (gpu.guarded_at(&old, misalignment), gpu.output(old.len()));
            let mut operands = JoinOperands {
                branch,
                norm,
                scale: 1.5,
                residual: &mut residual.buffer,
                normed: Some(NormedOutput { norm: next, values: &mut normed.buffer }),
            };
            join.execute(&gpu.stream, &mut operands).unwrap();

            let (actual, mut expected) = (gpu.read(&residual), sum(&old, &hosts[2].apply(&values)));
            expected.iter_mut().for_each(|value| *value *= 1.5);
            assert_close(&actual, &expected, features, BF16_ROUNDING, features);
            let expected = hosts[3].apply(&actual);
            assert_close(&gpu.read(&normed), &expected, features, BF16_ROUNDING, features);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_operands_are_named() {
    let gpu = gpus().next().unwrap();
    let join = ResidualJoin::compile(&gpu.compiler).unwrap();
    let [norm, narrow] = &[16, 8].map(|features| HostNorm::new(1, features).upload(&gpu));
    let memory = gpu.guarded::<bf16>(&[1.0; 96]).buffer;
    let rows = |first: usize, count: usize| memory.view(first * 16..(first + count) * 16).unwrap();
    let execute = |branch, first_normed| {
        let normed = NormedOutput { norm, values: &mut rows(first_normed, 2) };
        let residual = &mut rows(0, 2);
        let mut operands =
            JoinOperands { branch, norm, scale: 1.0, residual, normed: Some(normed) };
        join.execute(&gpu.stream, &mut operands)
    };
    let (short, overlapping, good) = (rows(2, 1), rows(1, 2), rows(2, 2));
    assert_refused(execute(BranchOutput::Single(&short), 4), "`branch` has 16 elements");
    assert_refused(execute(BranchOutput::Single(&overlapping), 4), "`residual` overlaps `branch`");
    assert_refused(execute(BranchOutput::Single(&good), 3), "`normed` overlaps `branch`");
    let sum = BranchOutput::NormedSum([(&good, norm), (&good, narrow)]);
    assert_refused(execute(sum, 4), "`norm weight` has 8 elements");
    execute(BranchOutput::Single(&good), 4).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn wide_rows_are_dealt_into_a_matrix_for_each_part() {
    for (rows, parts, features) in [(1, 42, 256), (5, 3, 27), (2, 1, 520)] {
        let [projected, added] = [1, 2].map(|seed| random(seed, rows * parts * features, 1.0));
        let norm = HostNorm::new(3, features);
        let sums: Vec<_> =
            norm.apply(&projected).iter().zip(&added).map(|(x, y)| (x + y) * 0.7).collect();
        let of_part = |part| sums.chunks(features).skip(part).step_by(parts).flatten().copied();
        let expected: Vec<_> = (0..parts).flat_map(of_part).collect();
        for gpu in gpus() {
            let mut output = gpu.output(expected.len());
            let mut operands = DealOperands {
                projected: &gpu.input(&projected),
                norm: &norm.upload(&gpu),
                added: &gpu.input(&added),
                scale: 0.7,
                parts,
                output: &mut output.buffer,
            };
            Dealer::compile(&gpu.compiler).unwrap().execute(&gpu.stream, &mut operands).unwrap();
            assert_close(&gpu.read(&output), &expected, features, BF16_ROUNDING, features);
        }
    }
}
