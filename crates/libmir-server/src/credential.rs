//! Who a request says that it comes from.

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};

/// The headers in which clients send keys. A proxy may check those that the server does not.
const KEY_HEADERS: [&str; 3] = ["authorization", "api-key", "x-api-key"];

/// Refuses a request that bears none of `keys`, if there are any. The time that it takes tells
/// nothing of them but their lengths.
pub fn check(headers: &HeaderMap, keys: &[String]) -> Result<()> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| bearer_token(value.as_bytes()));
    let given = [bearer, headers.get("x-api-key").map(HeaderValue::as_bytes)];
    let is_given =
        |key: &String| given.iter().flatten().any(|given| given.ct_eq(key.as_bytes()).into());
    if keys.is_empty() || keys.iter().any(is_given) {
        return Ok(());
    }
    let message = "the API key is wrong or missing: send `Authorization: Bearer KEY`";
    Err(Error::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

/// Every key that a request bears, whether or not the server asks for one.
pub fn of(headers: &HeaderMap) -> Value {
    let values = |name| {
        let values = headers.get_all(name).iter().map(|value| value.as_bytes());
        let spell = |bytes: &[u8]| bytes.escape_ascii().to_string();
        Value::from_iter(values.map(|value| match bearer_token(value) {
            Some(token) => json!({"bearer": spell(token)}),
            None => json!(spell(value)),
        }))
    };
    KEY_HEADERS.map(values).into()
}

fn bearer_token(header: &[u8]) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = header.split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}
