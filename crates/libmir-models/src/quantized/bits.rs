//! Little-endian bit streams. Eight codes of b bits fill b bytes, so they move eight at a time.

/// Calls the instance of `$function` for a width, whose shifts are then constants.
macro_rules! for_width {
    ($bits:expr, $function:ident $arguments:tt) => {
        match $bits {
            2 => $function::<2> $arguments,
            3 => $function::<3> $arguments,
            4 => $function::<4> $arguments,
            5 => $function::<5> $arguments,
            6 => $function::<6> $arguments,
            _ => $function::<8> $arguments,
        }
    };
}

/// Fills `codes` from the start of a stream.
pub(super) fn unpack(words: &[u32], bits: usize, codes: &mut [u8]) {
    let bytes = &bytemuck::cast_slice(words)[..(codes.len() * bits).div_ceil(8)];
    for_width!(bits, unpack_bytes(bytes, codes));
}

/// Writes `codes` to the start of a stream.
pub(super) fn pack(codes: &[u8], bits: usize, words: &mut [u32]) {
    let bytes = &mut bytemuck::cast_slice_mut(words)[..(codes.len() * bits).div_ceil(8)];
    for_width!(bits, pack_bytes(codes, bytes));
}

/// Zeroes what follows the first `used` bits in their last word.
pub(super) fn clear_padding(words: &mut [u32], used: usize) {
    if let Some(last) = words.get_mut(used / 32) {
        *last &= (1 << (used % 32)) - 1;
    }
}

fn unpack_bytes<const BITS: usize>(bytes: &[u8], codes: &mut [u8]) {
    let (whole, rest) = codes.as_chunks_mut::<8>();
    let (bytes, last) = bytes.split_at(whole.len() * BITS);
    for (codes, bytes) in whole.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        *codes = spread::<BITS>(join(bytes)).to_le_bytes();
    }
    rest.copy_from_slice(&spread::<BITS>(join(last)).to_le_bytes()[..rest.len()]);
}

fn pack_bytes<const BITS: usize>(codes: &[u8], bytes: &mut [u8]) {
    let (whole, rest) = codes.as_chunks::<8>();
    let (bytes, last) = bytes.split_at_mut(whole.len() * BITS);
    for (codes, bytes) in whole.iter().zip(bytes.as_chunks_mut::<BITS>().0) {
        bytes.copy_from_slice(&squeeze::<BITS>(join(codes)).to_le_bytes()[..BITS]);
    }
    last.copy_from_slice(&squeeze::<BITS>(join(rest)).to_le_bytes()[..last.len()]);
}

#[inline(always)]
fn join(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}

/// Gives each of eight adjacent codes a byte, by halving three times.
#[inline(always)]
fn spread<const BITS: usize>(codes: u64) -> u64 {
    let halve = |codes: u64, count: usize, lanes: u64| {
        let mask = ((1 << (count * BITS)) - 1) * lanes;
        codes & mask | (codes >> (count * BITS) & mask) << (count * 8)
    };
    halve(halve(halve(codes, 4, 1), 2, 0x1_0000_0001), 1, 0x1_0001_0001_0001)
}

/// The inverse of `spread`.
#[inline(always)]
fn squeeze<const BITS: usize>(codes: u64) -> u64 {
    let merge = |codes: u64, count: usize, lanes: u64| {
        let mask = ((1 << (count * BITS)) - 1) * lanes;
        codes & mask | (codes >> (count * 8) & mask) << (count * BITS)
    };
    merge(merge(merge(codes, 1, 0x1_0001_0001_0001), 2, 0x1_0000_0001), 4, 1)
}
