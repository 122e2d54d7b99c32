use bytemuck::{cast_slice, cast_slice_mut};
use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U16x3,
};
use image::RgbImage;

use super::{Error, Result};
use crate::{Image, VisionSpec};

/// Rows are scaled this many at a time, so that a large picture is never copied whole.
const BAND_ROWS: usize = 256;

/// Resizes a picture to whole blocks that keep its shape and fit in the budget.
pub(super) fn fit(picture: RgbImage, spec: &VisionSpec) -> Result<Image> {
    let (old_width, old_height) = (picture.width() as usize, picture.height() as usize);
    let [width, height] = blocks(old_width, old_height, spec)?.map(|side| side * spec.block_size());
    // Pillow scales rows first, and rounds to bytes before it scales columns.
    let mut pixels = Vec::with_capacity(width * old_height * 3);
    for band in picture.chunks(BAND_ROWS * old_width * 3) {
        let rows = band.len() / (old_width * 3);
        pixels.extend(bicubic(band, [old_width, rows], [width, rows])?);
    }
    let pixels = bicubic(&pixels, [width, old_height], [width, height])?;
    Ok(Image::new(spec, width, height, pixels)?)
}

/// The columns and rows of blocks. The operations are in transformers' order, to round alike.
pub(super) fn blocks(width: usize, height: usize, spec: &VisionSpec) -> Result<[usize; 2]> {
    let (block, most) = (spec.block_size(), spec.max_tokens);
    let Some(pixels) = spec.kept_pixels else { return Ok(filling(width, height, block, most)) };
    match keeping(width, height, block, pixels) {
        [columns, rows] if columns * rows <= most => Ok([columns, rows]),
        _ => {
            let reason = format!("it is too narrow to keep its shape in {most} tokens");
            Err(crate::Error::ImageSize { width, height, reason }.into())
        }
    }
}

/// The nearest size in whole blocks, unless that has too few pixels or too many.
fn keeping(width: usize, height: usize, block: usize, [least, most]: [usize; 2]) -> [usize; 2] {
    let (sides, area) = ([width, height].map(|side| side as f64), (width * height) as f64);
    let nearest = sides.map(|side| (side / block as f64).round_ties_even() as usize);
    let pixels = nearest[0] * nearest[1] * block * block;
    if pixels > most {
        sides.map(|side| ((side / (area / most as f64).sqrt() / block as f64) as usize).max(1))
    } else if pixels < least {
        sides.map(|side| (side * (least as f64 / area).sqrt() / block as f64).ceil() as usize)
    } else {
        nearest
    }
}

fn filling(width: usize, height: usize, block: usize, budget: usize) -> [usize; 2] {
    let factor = ((budget * block * block) as f64 / (width * height) as f64).sqrt();
    let strip = (width.max(height) / width.min(height)).min(budget);
    match [width, height].map(|side| (factor * side as f64 / block as f64) as usize) {
        [_, 0] => [strip, 1],
        [0, _] => [1, strip],
        sides => sides,
    }
}

/// The bytes pass through as 16-bit numbers, for which the filter's weights are precise enough to
/// round as Pillow does.
fn bicubic(pixels: &[u8], from: [usize; 2], to: [usize; 2]) -> Result<Vec<u8>> {
    let pixels: Vec<u16> = pixels.iter().map(|&byte| byte.into()).collect();
    let mut resized = vec![0u16; to[0] * to[1] * 3];
    let source =
        TypedImageRef::<U16x3>::from_buffer(from[0] as u32, from[1] as u32, cast_slice(&pixels));
    let target = TypedImage::from_buffer(to[0] as u32, to[1] as u32, cast_slice_mut(&mut resized));
    let (source, mut target) = (source.map_err(Error::corrupt)?, target.map_err(Error::corrupt)?);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(Error::corrupt)?;
    Ok(resized.into_iter().map(|value| value.min(255) as u8).collect())
}
