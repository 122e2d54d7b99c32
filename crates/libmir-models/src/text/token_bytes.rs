//! The bytes of a single token, which `tokenizers` gives only as valid text.

use std::char::REPLACEMENT_CHARACTER;

use tokenizers::{Result, Tokenizer};

pub(super) fn of(tokenizer: &Tokenizer, token: u32) -> Result<Vec<u8>> {
    let alone = tokenizer.decode(&[token], false)?;
    if alone.contains(REPLACEMENT_CHARACTER) {
        let spelling = tokenizer.id_to_token(token).unwrap_or_default();
        let bytes = fallback_byte(&spelling).map(|byte| vec![byte]);
        let bytes = bytes.or_else(|| spelling.chars().map(byte_level_byte).collect());
        return Ok(bytes.unwrap_or(alone.into()));
    }
    // A space may be dropped at the start of a text, but not behind another token.
    let twice = tokenizer.decode(&[token, token], false)?;
    Ok(twice.strip_prefix(&alone).unwrap_or(&alone).into())
}

/// Reads a spelling such as `<0xE2>`.
fn fallback_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// A byte-level vocabulary spells a visible byte as itself, and the others in order from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(character as usize - 0x100),
    }
}
