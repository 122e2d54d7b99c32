use std::fmt::{Debug, Display};

use bytemuck::Pod;
use mircuda::{Compiler, Context, DeviceBuffer, KernelPath, MemoryPool, Stream, bf16};
use mircuda_ops::{NormWeight, Weight};

/// Half a unit in the last place of a BF16 value, relative to it, at worst.
pub const BF16_ROUNDING: f32 = 1.0 / 256.0;

const GUARD: usize = 64;

#[derive(Clone)]
pub struct Gpu {
    pub stream: Stream,
    pub pool: MemoryPool,
    pub compiler: Compiler,
}

/// One for each of the [`Context::variants`].
pub fn gpus() -> impl Iterator<Item = Gpu> {
    Context::variants(0).map(Result::unwrap).map(|context| {
        println!("with {:?} kernels on {:?}", context.kernel_path(), context.device());
        Gpu {
            stream: Stream::new(&context).unwrap(),
            pool: MemoryPool::new(&context).unwrap(),
            compiler: Compiler::new(&context).unwrap(),
        }
    })
}

pub trait Float: Pod + Into<f32> {
    fn round(value: f32) -> Self;
}

impl Float for bf16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Float for f32 {
    fn round(value: f32) -> Self {
        value
    }
}

/// A buffer between two runs of NaN, which spoil a stray read and show a stray write.
pub struct Guarded<T: Float> {
    whole: DeviceBuffer<T>,
    start: usize,
    pub buffer: DeviceBuffer<T>,
}

impl Gpu {
    pub fn is_tuned(&self) -> bool {
        self.compiler.context().kernel_path() == KernelPath::Tuned
    }

    /// Packs a BF16 weight, which must pack.
    pub fn compact(&self, weight: Weight) -> Weight {
        let weight = weight.compacted(&self.compiler, &self.pool, &self.stream).unwrap();
        assert!(weight.layout().is_compact(), "{} stayed plain", weight.layout());
        weight
    }

    /// Starts `misalignment` elements past an aligned address.
    pub fn guarded_at<T: Float>(&self, values: &[f32], misalignment: usize) -> Guarded<T> {
        let start = GUARD + misalignment;
        let padded = [&vec![f32::NAN; start], values, &[f32::NAN; GUARD]].concat();
        let whole = self.upload(&padded.into_iter().map(T::round).collect::<Vec<_>>());
        Guarded { buffer: whole.view(start..start + values.len()).unwrap(), whole, start }
    }

    pub fn guarded<T: Float>(&self, values: &[f32]) -> Guarded<T> {
        self.guarded_at(values, 0)
    }

    pub fn input(&self, values: &[f32]) -> DeviceBuffer<bf16> {
        self.guarded(values).buffer
    }

    /// Full of NaN, so that an element that is not written fails the comparison.
    pub fn output<T: Float>(&self, len: usize) -> Guarded<T> {
        self.guarded(&vec![f32::NAN; len])
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> DeviceBuffer<T> {
        self.pool.upload(&self.stream, values).unwrap()
    }

    pub fn read<T: Float>(&self, guarded: &Guarded<T>) -> Vec<f32> {
        let whole = self.stream.read(&guarded.whole).unwrap();
        let mut whole: Vec<f32> = whole.into_iter().map(Into::into).collect();
        let values = whole.drain(guarded.start..guarded.start + guarded.buffer.len()).collect();
        assert!(whole.iter().all(|guard| guard.is_nan()), "a guard word was overwritten");
        values
    }
}

pub fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

/// Uniform BF16 values of that standard deviation.
pub fn random(seed: u64, len: usize, deviation: f32) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rounded((rng.f32() - 0.5) * 12f32.sqrt() * deviation)).collect()
}

/// Checks the relative L2 error of each run of `width` elements. Narrow rows are taken 64 elements
/// at a time, since one sum may cancel to nearly nothing.
#[track_caller]
pub fn assert_close(
    actual: &[f32],
    expected: &[f32],
    width: usize,
    tolerance: f32,
    case: impl Debug,
) {
    assert_eq!(actual.len(), expected.len(), "{case:?}");
    let width = width.max(64).min(actual.len());
    for start in (0..actual.len()).step_by(width).map(|start| start.min(actual.len() - width)) {
        let pairs = || actual[start..start + width].iter().zip(&expected[start..]);
        let difference: f32 = pairs().map(|(actual, expected)| (actual - expected).powi(2)).sum();
        let size: f32 = pairs().map(|(_, expected)| expected * expected).sum();
        let (error, first) =
            ((difference / size.max(1e-30)).sqrt(), pairs().take(6).collect::<Vec<_>>());
        assert!(error <= tolerance, "error {error} at {start} of {case:?}, starting {first:?}");
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Display>, cause: &str) {
    let message = result.err().map(|error| error.to_string()).expect("it should be refused");
    assert!(message.contains(cause), "{message:?} should name {cause:?}");
}

/// A random RMS norm on the host.
pub struct HostNorm {
    weights: Vec<f32>,
}

impl HostNorm {
    const EPSILON: f32 = 0.01;
    const OFFSET: f32 = 1.0;

    pub fn new(seed: u64, features: usize) -> Self {
        Self { weights: random(seed, features, 0.3) }
    }

    pub fn upload(&self, gpu: &Gpu) -> NormWeight {
        NormWeight::new(gpu.input(&self.weights), Self::EPSILON).unwrap().with_offset(Self::OFFSET)
    }

    pub fn apply(&self, rows: &[f32]) -> Vec<f32> {
        let normed = rows.chunks(self.weights.len()).flat_map(|row| {
            let mean = row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32;
            let factor = (mean + Self::EPSILON).sqrt().recip();
            row.iter()
                .zip(&self.weights)
                .map(move |(value, weight)| value * factor * (weight + Self::OFFSET))
        });
        normed.collect()
    }
}

/// Rotates one head in place, as `RopeTable` describes.
pub fn rotate(head: &mut [f32], position: usize, frequencies: &[f32], amplitude: f32) {
    for (first, frequency) in frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (x, y) = (head[first], head[first + frequencies.len()]);
        head[first] = (x * cos - y * sin) * amplitude;
        head[first + frequencies.len()] = (y * cos + x * sin) * amplitude;
    }
}

pub fn frequencies(pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| 10_000f32.powf(-(pair as f32) / pairs as f32)).collect()
}
