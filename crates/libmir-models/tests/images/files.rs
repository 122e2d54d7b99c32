use std::io::Cursor;

use image::{
    DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, RgbaImage, codecs::jpeg::JpegEncoder,
};
use libmir_models::images::MAX_FILE_BYTES;

use crate::{assert_refused, expected, file, pictures, processor};

const FORMATS: [ImageFormat; 3] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP];

fn encode(picture: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn wide() -> DynamicImage {
    image::load_from_memory(&file("wide.png")).unwrap()
}

#[test]
fn resizing_is_within_one_level_of_pillow() {
    for (image, name) in pictures().iter().zip(["wide.png", "tall.webp"]) {
        let expected = expected(name);
        assert_eq!(image.pixels().len(), expected.len());
        let worst = image.pixels().iter().zip(expected).map(|(a, e)| a.abs_diff(e)).max();
        assert!(worst <= Some(1), "{name} is off by {worst:?}");
    }
}

#[test]
fn a_header_tells_the_size_that_reading_gives() {
    for (file, image) in ["wide.png", "tall.webp"].map(file).iter().zip(pictures()) {
        let (size, stored) =
            (processor().measure(file).unwrap(), image::load_from_memory(file).unwrap());
        assert_eq!([size.tokens, size.bytes()], [image.tokens(), image.pixels().len()]);
        assert_eq!(size.file_pixels as u32, stored.width() * stored.height());
    }
    assert_refused(processor().measure(b"text"), "not a PNG");
}

#[test]
fn a_colour_profile_that_inflates_past_the_limit_is_skipped() {
    let (mut file, mut info) = (Vec::new(), png::Info::with_size(1, 1));
    info.icc_profile = Some(vec![0; 5 << 20].into());
    let encoder = png::Encoder::with_info(&mut file, info).unwrap();
    encoder.write_header().unwrap().write_image_data(&[9]).unwrap();
    assert!(processor().read(&file).unwrap().pixels().iter().all(|&byte| byte == 9));
}

#[test]
fn every_kind_of_pixel_gives_the_same_picture() {
    let (processor, grey) = (processor(), DynamicImage::from(wide().into_luma8()));
    let read = |picture: DynamicImage| processor.read(&encode(picture, ImageFormat::Png)).unwrap();
    let mut clear: RgbaImage = grey.to_rgba8();
    clear.pixels_mut().for_each(|pixel| pixel[3] = 0);
    let expected = read(grey.to_rgb8().into());
    for picture in [
        grey.to_luma16().into(),
        grey.to_luma_alpha8().into(),
        grey.to_rgb16().into(),
        grey.to_rgba16().into(),
        clear.into(),
        grey,
    ] {
        assert_eq!(read(picture), expected);
    }
}

#[test]
fn a_palette_gives_its_colours() {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, 2, 2);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(&[0, 0, 0, 10, 200, 30][..]);
    encoder.write_header().unwrap().write_image_data(&[1; 4]).unwrap();
    let image = processor().read(&file).unwrap();
    assert!(image.pixels().chunks(3).all(|pixel| pixel == [10, 200, 30]));
}

#[test]
fn a_photo_is_turned_as_its_exif_data_says() {
    // One entry: orientation 6, a quarter turn clockwise.
    const EXIF: &[u8] = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let mut photo = Vec::new();
    let mut encoder = JpegEncoder::new(&mut photo);
    encoder.set_exif_metadata(EXIF.into()).unwrap();
    wide().write_with_encoder(encoder).unwrap();
    let upright = encode(image::load_from_memory(&photo).unwrap().rotate90(), ImageFormat::Png);
    let image = processor().read(&photo).unwrap();
    assert!(image.height() > image.width());
    assert_eq!(image, processor().read(&upright).unwrap());
}

#[test]
fn extreme_shapes_fill_the_budget() {
    for (width, height, blocks) in [(1, 1, [8, 8]), (10_000, 10, [70, 1]), (10, 10_000, [1, 70])] {
        let picture = RgbImage::from_pixel(width, height, Rgb([9, 99, 199]));
        let image = processor().read(&encode(picture, ImageFormat::Png)).unwrap();
        assert_eq!([image.width(), image.height()], blocks.map(|side| side * 12));
        assert!(image.pixels().chunks(3).all(|pixel| pixel == [9, 99, 199]));
    }
}

#[test]
fn a_file_that_is_no_whole_image_is_refused() {
    let processor = processor();
    for format in FORMATS {
        let file = encode(wide(), format);
        assert!(processor.read(&file).is_ok());
        for length in [20, file.len() / 2] {
            println!("{length} bytes of {format:?}");
            assert_refused(processor.read(&file[..length]), "corrupt");
        }
    }
    for file in [&b""[..], b"plain text", b"GIF89a"] {
        assert_refused(processor.read(file), "not a PNG, JPEG or WebP");
    }
    assert_refused(processor.read(&vec![0; MAX_FILE_BYTES + 1]), "over the limit");
}

#[test]
fn a_header_past_the_limit_is_refused_before_its_pixels_are_read() {
    for (width, height) in [(8193, 8192), (65_536, 1)] {
        let mut file = Vec::new();
        let encoder = png::Encoder::new(&mut file, width, height);
        encoder.write_header().unwrap().write_chunk(png::chunk::IDAT, b"no pixels").unwrap();
        assert_refused(
            processor().read(&file),
            &format!("{width} x {height} pixels, which is over"),
        );
    }
}
