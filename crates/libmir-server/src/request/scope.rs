//! Which other requests a request shares cached pages with.

use libmir_models::text::Fields;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::options::CacheSharing;

pub struct Caller {
    pub credential: Value,
    pub sharing: CacheSharing,
}

impl Caller {
    /// The parts are hashed as JSON, in which none can pass for another, or run on into the next.
    pub fn take_scope(self, fields: &mut Fields) -> [u8; 32] {
        let [user, identifier, salt, metadata] =
            ["user", "safety_identifier", "cache_salt", "metadata"]
                .map(|name| fields.take_value(name));
        // Either field stands for the other, and both count if both are given.
        let users = [user.as_ref().or(identifier.as_ref()), identifier.as_ref().or(user.as_ref())];
        let anthropic_user = metadata.as_ref().map(|metadata| &metadata["user_id"]);
        let parts = match self.sharing {
            CacheSharing::User => json!([salt, self.credential, users, anthropic_user]),
            CacheSharing::Key => json!([salt, self.credential]),
            CacheSharing::All => json!([salt]),
        };
        Sha256::digest(parts.to_string()).into()
    }
}
