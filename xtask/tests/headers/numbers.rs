//! `numbers.h`

use std::f64::consts::{PI, TAU};

use half::bf16;

use crate::program::Headers;

/// Magnitudes below 2^-24 share level 0.
const SMALLEST_LEVEL: f32 = 1.0 / (1 << 24) as f32;

/// Every BF16 value but the NaNs, in ascending order.
fn ascending_values() -> Vec<bf16> {
    let mut values: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).filter(|v| !v.is_nan()).collect();
    values.sort_by(bf16::total_cmp);
    values
}

fn flush_to_zero(value: bf16) -> f32 {
    if value.to_f32().abs() < SMALLEST_LEVEL { 0.0 } else { value.to_f32() }
}

fn levels(headers: &Headers, values: &[bf16]) -> Vec<u32> {
    let bits: Vec<_> = values.iter().map(|value| [value.to_bits().into()]).collect();
    headers.call("bf16_level", &bits)
}

#[test]
fn each_half_of_a_word_decodes_to_its_bf16() {
    let headers = Headers::compile();
    for (function, index) in [("low_bf16", 0), ("high_bf16", 1)] {
        let words = (0..=u16::MAX).map(|bits| [bytemuck::cast([bits, !bits])]);
        headers.check(function, words, |[word], result| {
            let expected = bytemuck::cast::<u32, [bf16; 2]>(word)[index].to_f32();
            result == expected.to_bits() || (expected.is_nan() && f32::from_bits(result).is_nan())
        });
    }
}

#[test]
fn levels_number_the_values_consecutively_from_zero() {
    let values = ascending_values();
    let mut distinct: Vec<f32> = values.iter().copied().map(flush_to_zero).collect();
    distinct.dedup();
    let rank = |value: f32| distinct.partition_point(|&other| other < value) as i32;
    for (&value, level) in values.iter().zip(levels(&Headers::compile(), &values)) {
        assert_eq!(level.cast_signed(), rank(flush_to_zero(value)) - rank(0.0), "{value:e}");
    }
}

#[test]
fn a_level_gives_back_its_value() {
    let (headers, values) = (Headers::compile(), ascending_values());
    let levels = levels(&headers, &values);
    for (&value, bits) in values.iter().zip(headers.call::<1>("level_value", levels.as_chunks().0))
    {
        assert_eq!(f32::from_bits(bits), flush_to_zero(value));
    }
}

#[test]
fn a_reduced_angle_is_small_and_points_the_same_way() {
    let largest = (1 << 24) as f32;
    // The fastest pair of a rotation turns by whole radians. A prime stride samples the rest.
    let whole = (0..1 << 18).map(|position| position as f32);
    let sampled = (0..=largest.to_bits()).rev().step_by(4093).map(f32::from_bits);
    let angles = whole.chain(sampled).flat_map(|angle| [[angle.to_bits()], [(-angle).to_bits()]]);
    Headers::compile().check("reduce_angle", angles, |[angle], reduced| {
        let [angle, reduced] = [angle, reduced].map(|bits| f64::from(f32::from_bits(bits)));
        let turns = (angle - reduced) / TAU;
        // The count of turns is rounded in f32, so the bound loosens as the angle grows.
        let is_small = reduced.abs() <= PI + angle.abs() * f64::from(f32::EPSILON);
        is_small && (turns - turns.round()).abs() * TAU < 5e-7
    });
}
