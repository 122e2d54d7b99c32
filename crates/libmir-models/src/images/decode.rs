use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage, metadata::Orientation,
};

use super::error::{Error, Result};
use super::limits::{MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};

/// What a PNG decoder may take for rows and metadata, beside copies of the file's own bytes. A
/// colour profile could inflate to a thousand times its size, and is skipped if it does not fit.
const SCRATCH_BYTES: usize = 4 << 20;

/// The width and height that a file's header states.
pub(super) fn dimensions(file: &[u8]) -> Result<[usize; 2]> {
    let (width, height) = open(file)?.0.dimensions();
    Ok([width as usize, height as usize])
}

/// The upright picture of a file.
pub(super) fn rgb(file: &[u8]) -> Result<RgbImage> {
    let (mut decoder, format) = open(file)?;
    if format == ImageFormat::Jpeg && is_truncated_jpeg(file) {
        return Err(Error::corrupt("the JPEG file ends early"));
    }
    // Broken metadata is no reason to refuse a picture.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(Error::corrupt)?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// Reads and checks the header.
fn open(file: &[u8]) -> Result<(impl ImageDecoder, ImageFormat)> {
    if file.len() > MAX_FILE_BYTES {
        return Err(Error::FileTooLarge { bytes: file.len() });
    }
    let Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) =
        image::guess_format(file)
    else {
        return Err(Error::UnknownFormat);
    };
    let (mut reader, mut limits) =
        (ImageReader::with_format(Cursor::new(file), format), Limits::default());
    limits.max_alloc = Some((4 * file.len() + SCRATCH_BYTES) as u64);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(Error::corrupt)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize).map(|()| (decoder, format))
}

/// Whether no end marker follows the first scan. The decoder would fill in the rest with grey.
fn is_truncated_jpeg(mut rest: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: u8 = 0xd9;
    loop {
        let skipped = match *rest {
            [] => return true,
            [0xff, SCAN, ..] => return !rest.windows(2).any(|marker| marker == [0xff, END]),
            // These segments state their length, and may hold a thumbnail with markers of its own.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

fn check_size(width: usize, height: usize) -> Result<()> {
    if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        return Err(Error::TooManyPixels { width, height });
    }
    if width * height == 0 {
        return Err(Error::corrupt("it has no pixels"));
    }
    Ok(())
}
