use std::iter;

use mircuda::{
    DenseMatmulPlan, DenseMatmulSpec, DeviceBuffer, KernelPath, MatmulOutput, Result, Stream, bf16,
};

use crate::rig::{Rig, assert_refused};

const SHAPES: [[usize; 3]; 7] = [
    [1, 1, 1],
    [3, 1, 192],
    [5, 7, 13],
    [1, 2736, 64],
    [129, 131, 72],
    [136, 256, 128],
    [8, 16, 8192],
];
const GUARD: usize = 64;

trait Output: MatmulOutput + Into<f32> {
    /// The relative error of rounding to it, with room for the order of the sums.
    const TOLERANCE: f32;
    const FROM_F32: fn(f32) -> Self;
}

impl Output for bf16 {
    const TOLERANCE: f32 = 5e-3;
    const FROM_F32: fn(f32) -> Self = Self::from_f32;
}

impl Output for f32 {
    const TOLERANCE: f32 = 1e-3;
    const FROM_F32: fn(f32) -> Self = |value| value;
}

/// Values in [-1, 1) that `bf16` holds exactly.
fn random(len: usize, seed: u32) -> Vec<f32> {
    iter::successors(Some(seed), |x| Some(x.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)))
        .skip(2)
        .map(|x| (x >> 24) as f32 / 128.0 - 1.0)
        .take(len)
        .collect()
}

fn product(input: &[f32], weight: &[f32], k: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| iter::zip(a, b).map(|(a, b)| a * b).sum::<f32>();
    input.chunks(k).flat_map(|row| weight.chunks(k).map(move |column| dot(row, column))).collect()
}

/// A matrix on the device, between guards of NaN.
struct Guarded<T> {
    whole: DeviceBuffer<T>,
    matrix: DeviceBuffer<T>,
    start: usize,
}

impl<T: Output> Guarded<T> {
    fn new(rig: &Rig, values: &[f32], misalignment: usize) -> Result<Self> {
        let start = GUARD + misalignment;
        let all = [&vec![f32::NAN; start], values, &[f32::NAN; GUARD]].concat();
        let whole =
            rig.pool.upload(&rig.stream, &Vec::from_iter(all.into_iter().map(T::FROM_F32)))?;
        Ok(Self { matrix: whole.view(start..start + values.len())?, whole, start })
    }

    fn assert_holds(&self, stream: &Stream, expected: &[f32], case: &str) -> Result<()> {
        for (index, actual) in stream.read(&self.whole)?.into_iter().map(T::into).enumerate() {
            match index.checked_sub(self.start).and_then(|index| expected.get(index)) {
                Some(expected) => assert!(
                    (actual - expected).abs() <= T::TOLERANCE * expected.abs().max(1.0),
                    "{case}: {actual} at {index}, expected {expected}"
                ),
                None => assert!(actual.is_nan(), "{case}: the guard at {index} was overwritten"),
            }
        }
        Ok(())
    }
}

fn plan<Out: Output>(rig: &Rig, [m, n, k]: [usize; 3]) -> Result<DenseMatmulPlan<bf16, Out>> {
    DenseMatmulPlan::new(&rig.context, &rig.stream, DenseMatmulSpec::new(m, n, k)?)
}

fn check<Out: Output>(rig: &Rig, shape: [usize; 3], misalignment: usize) -> Result<()> {
    let (plan, [m, n, k]) = (plan::<Out>(rig, shape)?, shape);
    let (input, weight, old) = (random(m * k, 1), random(n * k, 2), random(m * n, 3));
    let plain = product(&input, &weight, k);
    let blended = Vec::from_iter(iter::zip(&plain, &old).map(|(new, old)| 0.5 * new - 2.0 * old));
    let input = Guarded::new(rig, &input, misalignment)?.matrix;
    let weight = Guarded::new(rig, &weight, misalignment)?.matrix;
    let unset = vec![f32::NAN; m * n];
    for (alpha, beta, before, expected) in [(1.0, 0.0, unset, plain), (0.5, -2.0, old, blended)] {
        let mut output = Guarded::<Out>::new(rig, &before, misalignment)?;
        plan.execute(&rig.stream, &input, &weight, &mut output.matrix, alpha, beta)?;
        let case = format!("{plan:?}, off by {misalignment}, beta {beta}");
        output.assert_holds(&rig.stream, &expected, &case)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn products_match_the_host_at_awkward_shapes_and_alignments() -> Result<()> {
    Rig::on_each_path(|rig| {
        for (shape, misalignment) in SHAPES.into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 8)]) {
            check::<bf16>(rig, shape, misalignment)?;
            check::<f32>(rig, shape, misalignment)?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn only_the_tuned_path_uses_cublaslt() -> Result<()> {
    Rig::on_each_path(|rig| {
        let tuned = rig.context.kernel_path() == KernelPath::Tuned;
        assert_eq!(plan::<bf16>(rig, [128, 128, 128])?.uses_cublaslt(), tuned);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_captured_product_outlives_its_plan() -> Result<()> {
    Rig::on_each_path(|rig| {
        // A long, narrow product is split along k, which takes a workspace.
        let shape @ [m, n, k] = [8, 16, 8192];
        let (input, weight, plan) = (random(m * k, 1), random(n * k, 2), plan::<f32>(rig, shape)?);
        let expected = product(&input, &weight, k);
        let (input, weight) = (Guarded::new(rig, &input, 0)?, Guarded::new(rig, &weight, 0)?);
        let mut output = Guarded::new(rig, &vec![0.0; m * n], 0)?;
        let graph = rig.stream.capture(|stream| {
            plan.execute(stream, &input.matrix, &weight.matrix, &mut output.matrix, 0.5, 1.0)
        })?;
        drop((plan, input, weight));
        graph.launch(&rig.stream)?;
        graph.launch(&rig.stream)?;
        output.assert_holds(&rig.stream, &expected, "two halves")
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_operand_is_named() -> Result<()> {
    Rig::on_each_path(|rig| {
        let (plan, memory) = (plan::<bf16>(rig, [2, 3, 4])?, rig.pool.allocate(&rig.stream, 32)?);
        let run = |input, weight, output| {
            let (input, weight) = (memory.view(input)?, memory.view(weight)?);
            plan.execute(&rig.stream, &input, &weight, &mut memory.view(output)?, 1.0, 0.0)
        };
        assert_refused(run(0..7, 8..20, 20..26), "the input has 7 elements, but 8 are expected");
        assert_refused(run(0..8, 8..19, 20..26), "the weight has 11 elements, but 12");
        assert_refused(run(0..8, 8..20, 20..27), "the output has 7 elements, but 6");
        assert_refused(run(0..8, 8..20, 19..25), "overlaps");
        run(0..8, 8..20, 20..26)
    })
}
