//! Which other requests a request shares cached pages with.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::fields::Fields;
use crate::options::CacheSharing;

/// The parts are hashed as JSON, in which none can pass for another, or run on into the next.
pub fn take(fields: &mut Fields, credential: Value, sharing: CacheSharing) -> [u8; 32] {
    let [user, identifier, salt] =
        ["user", "safety_identifier", "cache_salt"].map(|name| fields.take_value(name));
    // Either field stands for the other, and both count if both are given.
    let users = [user.as_ref().or(identifier.as_ref()), identifier.as_ref().or(user.as_ref())];
    let parts = match sharing {
        CacheSharing::User => json!([salt, credential, users]),
        CacheSharing::Key => json!([salt, credential]),
        CacheSharing::All => json!([salt]),
    };
    Sha256::digest(parts.to_string()).into()
}
