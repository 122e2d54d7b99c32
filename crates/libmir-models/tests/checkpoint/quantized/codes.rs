//! Every FP4, FP8 and E8M0 code, under every scale code.

use safetensors::Dtype;
use serde_json::json;

use super::{
    formulas::{e8m0, fp4, fp8, pack},
    synthetic::{model, part, table, up},
};
use crate::support::values;

/// Row `s` holds every code, under the scale code `s`.
fn assert_all_codes(mode: &str, bits: usize, group_size: usize, value: fn(u32, u32) -> f64) {
    let shape @ [rows, columns] = [256, group_size.max(1 << bits)];
    let code = |column: usize| (column % (1 << bits)) as u32;
    let codes = pack(table(shape, |_, column| code(column)), bits);
    let scales = table([rows, columns / group_size], |row, _| row as u8);
    let parts = vec![
        part("weight", Dtype::U32, &[rows, columns * bits / 32], &codes),
        part("scales", Dtype::U8, &[rows, columns / group_size], &scales),
    ];
    let settings = json!({"mode": mode, "bits": bits, "group_size": group_size});
    let checkpoint = model(shape, settings, parts).open().unwrap();
    let expected = table(shape, |row, column| value(code(column), row as u32) as f32);
    for (index, (actual, expected)) in values(up(&checkpoint)).into_iter().zip(expected).enumerate()
    {
        assert!(
            actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan(),
            "code {} under scale {} is {actual:e}, not {expected:e}",
            code(index % columns),
            index / columns,
        );
    }
}

#[test]
fn fp4_under_fp8() {
    assert_all_codes("nvfp4", 4, 16, |code, scale| fp4(code) * fp8(scale));
}

#[test]
fn fp4_under_e8m0() {
    assert_all_codes("mxfp4", 4, 32, |code, scale| fp4(code) * e8m0(scale));
}

#[test]
fn fp8_under_e8m0() {
    assert_all_codes("mxfp8", 8, 32, |code, scale| fp8(code) * e8m0(scale));
}
