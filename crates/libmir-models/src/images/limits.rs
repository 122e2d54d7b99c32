/// The longest image file: 64 MiB.
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// The most pixels of an image file: those of 8,192 x 8,192.
pub const MAX_PIXELS: usize = 1 << 26;
/// The most pixels along one side of an image file.
pub const MAX_SIDE: usize = 65_535;
