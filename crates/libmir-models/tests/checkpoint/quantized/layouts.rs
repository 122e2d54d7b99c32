//! The same weights in each dialect's layout, at awkward shapes.

use std::fs;

use libmir_models::{AffineOffset, Checkpoint, Encoding, Matrix, bf16};
use safetensors::Dtype::{self, F8_E4M3, F32, I8, I32, U8, U32};
use serde_json::{Value, json};

use super::{
    formulas::{assert_close, decode, fp4, fp8, pack},
    synthetic::{compressed_tensors, model, part, scramble, table, up},
};
use crate::support::{Folder, Tensor, fixture, values};

/// One row; no whole word of rows or of columns; many tasks; a short last group.
const SHAPES: [[usize; 2]; 4] = [[1, 576], [13, 75], [2736, 32], [70, 192]];

/// An affine matrix with zero points.
#[derive(Clone, Copy)]
struct Weights {
    shape: [usize; 2],
    bits: usize,
    group_size: usize,
    symmetric: bool,
    scattered: bool,
}

impl Weights {
    fn new(shape: [usize; 2], bits: usize) -> Self {
        Self { shape, bits, group_size: 128, symmetric: false, scattered: false }
    }

    fn groups(self) -> usize {
        self.shape[1].div_ceil(self.group_size)
    }

    fn group(self, column: usize) -> usize {
        (if self.scattered { column * 37 % self.shape[1] } else { column }) / self.group_size
    }

    fn code(self, row: usize, column: usize) -> u32 {
        scramble(row, column, self.bits)
    }

    fn zero(self, row: usize, group: usize) -> u32 {
        if self.symmetric { 1 << (self.bits - 1) } else { scramble(group + 9, row, self.bits) }
    }

    fn scale(self, row: usize, group: usize) -> f32 {
        (scramble(row + 5, group, 7) + 1) as f32 / 64.0
    }

    fn values(self) -> Vec<f32> {
        table(self.shape, |row, column| {
            let group = self.group(column);
            (self.code(row, column) as f32 - self.zero(row, group) as f32) * self.scale(row, group)
        })
    }

    fn row_streams(self) -> Vec<Vec<u32>> {
        let [rows, columns] = self.shape;
        (0..rows).map(|row| pack((0..columns).map(|k| self.code(row, k)), self.bits)).collect()
    }

    fn zero_streams(self, less: u32) -> Vec<Vec<u32>> {
        let zeros =
            |group| (0..self.shape[0]).map(move |row| self.zero(row, group).wrapping_sub(less));
        (0..self.groups()).map(|group| pack(zeros(group), self.bits)).collect()
    }

    fn by_row(self, name: &str, at: impl Fn(usize, usize) -> f32) -> Tensor {
        let shape = [self.shape[0], self.groups()];
        part(name, F32, &shape, &table(shape, at))
    }

    fn transposed_scales(self) -> Tensor {
        let shape = [self.groups(), self.shape[0]];
        part("scales", F32, &shape, &table(shape, |group, row| self.scale(row, group)))
    }

    fn index(self, name: &str) -> Tensor {
        let groups: Vec<_> = (0..self.shape[1]).map(|column| self.group(column) as u32).collect();
        part(name, I32, &[groups.len()], &groups)
    }

    fn mlx(self) -> Folder {
        let parts = vec![
            stacked("weight", U32, &self.row_streams()),
            self.by_row("scales", |row, group| self.scale(row, group)),
            self.by_row("biases", |row, group| {
                self.scale(row, group) * -(self.zero(row, group) as f32)
            }),
        ];
        model(self.shape, json!({"bits": self.bits, "group_size": self.group_size}), parts)
    }

    fn compressed_tensors(self) -> Folder {
        let parts = vec![
            stacked("weight_packed", I32, &self.row_streams()),
            self.by_row("weight_scale", |row, group| self.scale(row, group)),
            transposed("weight_zero_point", &self.zero_streams(0)),
            self.index("weight_g_idx"),
        ];
        let weights =
            json!({"num_bits": self.bits, "group_size": self.group_size, "symmetric": false});
        model(self.shape, compressed_tensors("pack-quantized", weights), parts)
    }

    fn gptq(self, format: &str) -> Folder {
        let parts = vec![
            transposed("qweight", &self.row_streams()),
            self.transposed_scales(),
            stacked("qzeros", I32, &self.zero_streams((format == "gptq").into())),
            self.index("g_idx"),
        ];
        let settings = json!({
            "quant_method": "gptq", "checkpoint_format": format, "bits": self.bits,
            "group_size": self.group_size, "desc_act": self.scattered,
        });
        model(self.shape, settings, parts)
    }

    fn awq(self) -> Folder {
        let rows = || {
            (0..self.shape[0]).step_by(8).flat_map(|row| [0, 2, 4, 6, 1, 3, 5, 7].map(|n| row + n))
        };
        let streams = |count, at: fn(Self, usize, usize) -> u32| -> Vec<_> {
            (0..count).map(|index| pack(rows().map(|row| at(self, row, index)), 4)).collect()
        };
        let parts = vec![
            stacked("qweight", I32, &streams(self.shape[1], Self::code)),
            self.transposed_scales(),
            stacked("qzeros", I32, &streams(self.groups(), Self::zero)),
        ];
        model(self.shape, json!({"quant_method": "awq", "group_size": self.group_size}), parts)
    }
}

fn stacked(name: &str, dtype: Dtype, streams: &[Vec<u32>]) -> Tensor {
    part(name, dtype, &[streams.len(), streams[0].len()], &streams.concat())
}

fn transposed(name: &str, streams: &[Vec<u32>]) -> Tensor {
    let shape = [streams[0].len(), streams.len()];
    part(name, I32, &shape, &table(shape, |word, stream| streams[stream][word]))
}

/// Checks the whole matrix, its codes, and a rectangle that starts inside a word and a group.
#[track_caller]
fn assert_holds(matrix: Matrix, expected: &[f32]) {
    assert_close(&values(matrix), expected);
    assert_close(&decode(matrix), expected);
    let (rows, columns) = (matrix.rows() / 3..matrix.rows(), 5..matrix.columns() - 2);
    let mut part = vec![bf16::NAN; rows.len() * columns.len()];
    matrix.read_bf16(rows.clone(), columns.clone(), &mut part).unwrap();
    let whole = values(matrix);
    let same = rows.flat_map(|row| &whole[row * matrix.columns()..][columns.clone()]);
    assert!(same.map(|&value| bf16::from_f32(value)).eq(part));
}

#[test]
fn every_fixture_has_the_values_that_its_codes_describe() {
    let mut encodings = Vec::new();
    for entry in fs::read_dir(fixture("")).unwrap() {
        let checkpoint = Checkpoint::open(entry.unwrap().path()).unwrap();
        let matrices = checkpoint.spec().matrices().map(|spec| checkpoint.matrix(spec).unwrap());
        for matrix in matrices.filter(|matrix| matrix.encoding() != Encoding::Dense) {
            assert_close(&values(matrix), &decode(matrix));
            encodings.push(matrix.encoding());
        }
    }
    assert!(
        [Encoding::NvFp4, Encoding::MxFp4, Encoding::MxFp8]
            .iter()
            .all(|one| encodings.contains(one))
    );
}

#[test]
fn mlx_at_every_width() {
    for (bits, shape) in [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| SHAPES.map(|s| (bits, s))) {
        let weights = Weights::new(shape, bits);
        assert_holds(up(&weights.mlx().open().unwrap()), &weights.values());
    }
}

#[test]
fn awq_at_awkward_shapes() {
    for weights in SHAPES.map(|shape| Weights::new(shape, 4)) {
        assert_holds(up(&weights.awq().open().unwrap()), &weights.values());
    }
}

#[test]
fn gptq_at_every_width_in_both_versions() {
    for (bits, shape) in [2, 3, 4, 8].into_iter().flat_map(|bits| SHAPES.map(|s| (bits, s))) {
        let weights = Weights::new(shape, bits);
        for format in ["gptq", "gptq_v2"] {
            let checkpoint = weights.gptq(format).open().unwrap();
            assert_eq!(up(&checkpoint).column_order(), None);
            assert_holds(up(&checkpoint), &weights.values());
        }
    }
}

#[test]
fn scattered_groups_are_gathered() {
    for (bits, shape) in [(3, [13, 75]), (4, [70, 192]), (8, [1, 576])] {
        let weights = Weights { scattered: true, group_size: 32, ..Weights::new(shape, bits) };
        for folder in [weights.gptq("gptq"), weights.compressed_tensors()] {
            let checkpoint = folder.open().unwrap();
            let order = up(&checkpoint).column_order().unwrap();
            assert!(
                (0..).zip(order).all(|(j, &feature)| weights.group(feature as usize) == j / 32)
            );
            assert_holds(up(&checkpoint), &weights.values());
        }
    }
}

#[test]
fn central_zero_points_are_symmetric() {
    for (symmetric, offset) in [(true, AffineOffset::Symmetric), (false, AffineOffset::ZeroPoint)] {
        let weights = Weights { symmetric, ..Weights::new([13, 192], 4) };
        for folder in [weights.gptq("gptq"), weights.awq(), weights.compressed_tensors()] {
            let checkpoint = folder.open().unwrap();
            let matrix = up(&checkpoint);
            assert_eq!(matrix.encoding(), Encoding::Affine { bits: 4, group_size: 128, offset });
            assert_eq!(matrix.read_quantized(0..13).unwrap().offsets.is_empty(), symmetric);
            assert_holds(matrix, &weights.values());
        }
    }
}

#[test]
fn signed_bytes_become_unsigned_codes() {
    let shape = [5, 75];
    let code = |row, column| scramble(row, column, 8) as i8;
    let parts = vec![
        part("weight", I8, &shape, &table(shape, code)),
        part("weight_scale", F32, &[5, 1], &[1.0_f32, 2.0, 3.0, 4.0, 5.0]),
    ];
    let settings =
        compressed_tensors("int-quantized", json!({"num_bits": 8, "strategy": "channel"}));
    let expected = table(shape, |row, column| f32::from(code(row, column)) * (row + 1) as f32);
    assert_holds(up(&model(shape, settings, parts).open().unwrap()), &expected);
}

#[test]
fn fp8_scales_cover_a_tensor_a_row_or_a_block() {
    let shape @ [rows, columns] = [200, 330];
    let code = |row, column| scramble(row, column, 8) & 0xfe;
    let float = |weights| compressed_tensors("float-quantized", weights);
    let block = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let modelopt = |algorithm| json!({"quant_method": "modelopt", "quant_algo": algorithm});
    let cases: [(Value, _, &[usize], _); 6] = [
        (block, "weight_scale_inv", &[2, 3], [128, 128]),
        (json!({"quant_method": "fp8"}), "weight_scale", &[], shape),
        (modelopt("FP8"), "weight_scale", &[], shape),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", &[rows], [1, columns]),
        (
            float(json!({"num_bits": 8, "type": "float", "strategy": "tensor"})),
            "weight_scale",
            &[1],
            shape,
        ),
        (
            float(json!({"num_bits": 8, "type": "float", "group_size": 64})),
            "weight_scale",
            &[rows, 6],
            [1, 64],
        ),
    ];
    for (settings, name, stored_shape, [height, width]) in cases {
        let scale = |down: usize, across: usize| (7 * down + across + 2) as f32;
        let parts = vec![
            part("weight", F8_E4M3, &shape, &table(shape, |row, k| code(row, k) as u8)),
            part(
                name,
                F32,
                stored_shape,
                &table([rows.div_ceil(height), columns.div_ceil(width)], scale),
            ),
        ];
        let expected =
            table(shape, |row, k| fp8(code(row, k)) as f32 * scale(row / height, k / width));
        assert_holds(up(&model(shape, settings, parts).open().unwrap()), &expected);
    }
}

#[test]
fn nvfp4_global_scales_follow_each_tools_convention() {
    let (shape, largest) = ([3, 48], 0.37_f32);
    let codes = pack(table(shape, |row, column| scramble(row, column, 4)), 4);
    let scales = table([3, 3], |row, group| scramble(row, group, 6) as u8);
    let expected = table(shape, |row, column| {
        let scale = fp8(scales[row * 3 + column / 16].into()) * f64::from(largest) / 2688.0;
        (fp4(scramble(row, column, 4)) * scale) as f32
    });
    let fp4_groups = json!({"num_bits": 4, "type": "float", "group_size": 16});
    let modelopt = (
        json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        vec![
            part("weight", U8, &[3, 24], &codes),
            part("weight_scale", F8_E4M3, &[3, 3], &scales),
            part("weight_scale_2", F32, &[], &[largest / 2688.0]),
        ],
    );
    let compressed = (
        compressed_tensors("nvfp4-pack-quantized", fp4_groups),
        vec![
            part("weight_packed", U8, &[3, 24], &codes),
            part("weight_scale", F8_E4M3, &[3, 3], &scales),
            part("weight_global_scale", F32, &[1], &[2688.0 / largest]),
        ],
    );
    let mlx = (
        json!({"mode": "nvfp4", "bits": 4}),
        vec![
            part("weight", U32, &[3, 6], &codes),
            part("scales", U8, &[3, 3], &scales),
            part("global_scale", F32, &[1], &[largest]),
        ],
    );
    for (settings, parts) in [modelopt, compressed, mlx] {
        assert_holds(up(&model(shape, settings, parts).open().unwrap()), &expected);
    }
}
