//! Parses a body, unless its tree would be too deep or too large.

use serde_json::Value;

use crate::budget::Share;
use crate::error::{Error, Result};

const MAX_DEPTH: usize = 32;

const MAX_VALUES: usize = 1 << 20;

/// What a parsed value takes, for as little as two bytes of the body.
const VALUE_BYTES: usize = 96;

/// Adds the memory of the tree to `share` first.
pub fn parse(body: &[u8], share: &mut Share) -> Result<Value> {
    share.grow(count_values(body)? * VALUE_BYTES)?;
    serde_json::from_slice(body)
        .map_err(|error| Error::bad_request(format_args!("the body is not JSON: {error}")))
}

fn count_values(body: &[u8]) -> Result<usize> {
    let (mut depth, mut values, mut in_string) = (0_usize, 0, false);
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (true, b'\\') => drop(bytes.next()),
            (_, b'"') => in_string = !in_string,
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Error::bad_request(format!("the body nests more than {MAX_DEPTH} deep")));
        }
        if values > MAX_VALUES {
            return Err(Error::bad_request(format!("the body has more than {MAX_VALUES} values")));
        }
    }
    Ok(values)
}
