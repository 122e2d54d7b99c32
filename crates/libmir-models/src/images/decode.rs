use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, metadata::Orientation,
};

use super::{Error, Result};

/// The longest image file: 64 MiB.
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// The most pixels of an image file: those of 8,192 x 8,192.
pub const MAX_PIXELS: usize = 1 << 26;
/// The most pixels along one side of an image file.
pub const MAX_SIDE: usize = 65_535;

/// The upright picture of a file.
pub(super) fn rgb(file: &[u8]) -> Result<RgbImage> {
    if file.len() > MAX_FILE_BYTES {
        return Err(Error::FileTooLarge { bytes: file.len() });
    }
    let Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) =
        image::guess_format(file)
    else {
        return Err(Error::UnknownFormat);
    };
    let reader = ImageReader::with_format(Cursor::new(file), format);
    let mut decoder = reader.into_decoder().map_err(Error::corrupt)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    if format == ImageFormat::Jpeg && is_truncated_jpeg(file) {
        return Err(Error::corrupt("the JPEG file ends early"));
    }
    // Broken metadata is no reason to refuse a picture.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(Error::corrupt)?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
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
