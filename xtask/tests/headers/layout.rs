//! `layout.h`

use std::collections::HashSet;

use itertools::{Itertools, iproduct};

use crate::program::Headers;

#[test]
fn ceil_div_rounds_up() {
    let values = (0..1000).chain([1 << 31, u32::MAX - 256]);
    let arguments = iproduct!(values, 1..=256).map(Into::into);
    Headers::compile().check("ceil_div", arguments, |[value, divisor], quotient| {
        quotient == value.div_ceil(divisor)
    });
}

#[test]
fn a_swizzle_permutes_each_row_and_spreads_a_column_over_all_banks() {
    let headers = Headers::compile();
    for row_bytes in (128..=1024).step_by(128) {
        let chunks = row_bytes / 16;
        let arguments = iproduct!(0..256, 0..chunks, [row_bytes]).map(Into::into).collect_vec();
        let offsets = headers.call::<3>("swizzled_offset", &arguments);
        let rows = offsets.chunks(chunks as usize).collect_vec();
        for (row, start) in rows.iter().zip((0..).step_by(row_bytes as usize)) {
            let in_order = (start..start + row_bytes).step_by(16);
            itertools::assert_equal(row.iter().copied().sorted(), in_order);
        }
        for (eight_rows, chunk) in iproduct!(rows.windows(8), 0..chunks as usize) {
            let banks: HashSet<_> = eight_rows.iter().map(|row| row[chunk] % 128).collect();
            assert_eq!(banks.len(), 8, "chunk {chunk} of rows of {row_bytes} bytes");
        }
    }
}

#[test]
fn a_swizzle_of_128_byte_rows_is_the_one_that_bulk_copies_write() {
    let arguments = iproduct!(0..256, 0..8, [128]).map(Into::into);
    Headers::compile().check("swizzled_offset", arguments, |[row, chunk, _], offset| {
        // The hardware folds bits 7 to 9 of an address into bits 4 to 6.
        let plain = row * 128 + chunk * 16;
        offset == plain ^ ((plain >> 3) & 0x70)
    });
}

#[test]
fn gate_and_up_alternate_every_eight_rows() {
    let in_fused_order = iproduct!((0..65_536).step_by(8), 0..2, 0..8)
        .map(|(first, half, offset)| [first + offset, half]);
    let mut fused_rows = 0..;
    Headers::compile().check("gated_row", in_fused_order, |_, row| fused_rows.next() == Some(row));
}

#[test]
fn kv_slots_run_through_pages_then_heads_then_tokens() {
    let headers = Headers::compile();
    for (heads, shift) in iproduct!(1..=8, 0..=8) {
        // A page may hold any part of a sequence: here page p holds part 7 - p.
        let in_memory_order = iproduct!(0..8, 0..heads, 0..1 << shift)
            .map(|(page, head, token)| [page, head, ((7 - page) << shift) + token, heads, shift]);
        let mut slots = 0..;
        headers.check("kv_slot", in_memory_order, |_, slot| slots.next() == Some(slot));
    }
}

#[test]
fn kv_slots_use_all_32_bits() {
    let last_of_everything = [(1 << 25) - 1, 7, 15, 8, 4];
    assert_eq!(Headers::compile().call("kv_slot", &[last_of_everything]), [u32::MAX]);
}

#[test]
fn a_window_counts_the_query_itself() {
    let sizes = || (0..300).chain([4096, 1 << 31, u32::MAX - 1]);
    let arguments = iproduct!(sizes(), sizes()).map(Into::into);
    Headers::compile().check("window_begin", arguments, |[position, window], begin| {
        let seen = if window == 0 { position + 1 } else { window.min(position + 1) };
        begin == position + 1 - seen
    });
}

#[test]
fn further_splits_stay_within_their_shares_of_the_context() {
    let counts = (0..5000).chain((5000..1 << 30).step_by(4_000_037));
    let arguments =
        iproduct!(counts, [128, 256, 1000, 1 << 31], [256, 512], [32, 128]).map(Into::into);
    Headers::compile().check(
        "split_count",
        arguments,
        |[count, share, max_whole, most], splits| {
            let [count, share, splits, most] = [count, share, splits, most].map(u64::from);
            let is_enough = count <= splits * share + share / 2 || splits == most;
            let is_right = (splits - 1) * share < count && splits <= most && is_enough;
            if count <= u64::from(max_whole) { splits == 1 } else { is_right }
        },
    );
}

#[test]
fn banded_order_visits_every_tile_once_in_bands_of_eight() {
    let (mut arguments, mut expected) = (Vec::new(), Vec::new());
    for (features, tokens) in iproduct!(1..=24, 1..=40) {
        arguments.extend((0..features * tokens).map(|tile| [tile, features, tokens]));
        for band in (0..tokens).collect_vec().chunks(8) {
            expected.extend(iproduct!(0..features, band.iter().copied()));
        }
    }
    let headers = Headers::compile();
    let features = headers.call("banded_tile.feature", &arguments);
    let tokens = headers.call("banded_tile.token", &arguments);
    itertools::assert_equal(features.into_iter().zip(tokens), expected.iter().copied());

    let tiles = expected.iter().zip(&arguments);
    let tiles = tiles.map(|(tile, [_, features, tokens])| [tile.0, tile.1, *features, *tokens]);
    let places = headers.call("banded_place", &tiles.collect_vec());
    itertools::assert_equal(places, arguments.iter().map(|[place, ..]| *place));
}

#[test]
fn codes_lie_where_the_mma_wants_their_values() {
    let headers = Headers::compile();
    // Register r of operand `step` has row g + 8 * (r % 2), and two columns from 2t + 8 * (r / 2).
    let mut places = Vec::new();
    for (lane, pair) in (0..32).flat_map(|lane| (0..16).map(move |pair| (lane, pair))) {
        let (row, column) =
            (lane / 4 + pair % 2 * 8, pair / 4 * 16 + pair % 4 / 2 * 8 + lane % 4 * 2);
        places.extend([([row, column], lane, pair), ([row + 32, column + 129], lane, pair)]);
    }
    let arguments: Vec<_> = places.iter().map(|place| place.0).collect();
    assert!(
        headers.call("code_lane", &arguments).into_iter().eq(places.iter().map(|place| place.1))
    );
    assert!(
        headers.call("code_pair", &arguments).into_iter().eq(places.iter().map(|place| place.2))
    );
}

#[test]
fn the_words_of_all_lanes_fill_a_block() {
    let headers = Headers::compile();
    for bits in [2, 3, 4, 5, 6, 8, 12] {
        let words: Vec<_> =
            (0..32 * bits).map(|index| [bits, index / bits, index % bits]).collect();
        let mut places = headers.call("code_word", &words);
        if bits % 4 == 0 {
            assert!(places.chunks(4).all(|four| four[0] % 4 == 0 && four[3] == four[0] + 3));
        }
        places.sort_unstable();
        assert!(places.into_iter().eq(0..32 * bits));
    }
}

#[test]
fn a_word_of_bytes_has_two_pairs_of_one_row() {
    let (headers, pairs) = (Headers::compile(), Vec::from_iter((0..16).map(|pair| [pair])));
    let places =
        headers.call("quad_word", &pairs).into_iter().zip(headers.call("quad_byte", &pairs));
    // The operands of an FP8 product alternate between the upper row and the lower one.
    let step = |step: u32| [(2 * step, 0), (2 * step + 1, 0), (2 * step, 2), (2 * step + 1, 2)];
    itertools::assert_equal(places, (0..4).flat_map(step));
}

#[test]
fn a_record_pairs_each_row_with_the_one_eight_further_on() {
    let rows: Vec<_> = (16..24).flat_map(|row| [[row], [row + 8]]).collect();
    assert!(Headers::compile().call("record_place", &rows).into_iter().eq(0..16));
}

#[test]
fn a_split_tile_names_the_blocks_that_take_its_steps() {
    let headers = Headers::compile();
    let cases = || {
        (0..20).flat_map(|tile| {
            (1..40).flat_map(move |steps| (1..50).map(move |share| [tile, steps, share]))
        })
    };
    let blocks = |[tile, steps, share]: [u32; 3]| {
        (tile * steps..(tile + 1) * steps).map(move |step| step / share)
    };
    headers.check("blocks_of_tile.begin", cases(), |case, begin| blocks(case).min() == Some(begin));
    headers.check("blocks_of_tile.end", cases(), |case, end| blocks(case).max() == Some(end - 1));
}
