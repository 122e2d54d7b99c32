use std::fmt;
use std::time::Duration;

/// A [`Server`](crate::Server)'s key and limits.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What a request to `/v1` must bear as `Authorization: Bearer KEY`. Default: none.
    pub api_key: Option<String>,
    /// A larger body gets 413. Default: 16 MiB.
    pub max_body_bytes: usize,
    /// The answers that may wait beside a full batch. Further requests get 429. Default: 512.
    pub max_queue: usize,
    /// How long a client may take to send its headers, to send its body, or to take more of a
    /// response. An idle connection is closed after the same time. Default: 60 s.
    pub client_timeout: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_key: None,
            max_body_bytes: 16 << 20,
            max_queue: 512,
            client_timeout: Duration::from_secs(60),
        }
    }
}

impl ServerOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`api_key`](Self::api_key).
    #[must_use]
    pub fn with_api_key(self, api_key: impl Into<String>) -> Self {
        Self { api_key: Some(api_key.into()), ..self }
    }

    /// Sets [`max_body_bytes`](Self::max_body_bytes).
    #[must_use]
    pub fn with_max_body_bytes(self, max_body_bytes: usize) -> Self {
        Self { max_body_bytes, ..self }
    }

    /// Sets [`max_queue`](Self::max_queue).
    #[must_use]
    pub fn with_max_queue(self, max_queue: usize) -> Self {
        Self { max_queue, ..self }
    }

    /// Sets [`client_timeout`](Self::client_timeout).
    #[must_use]
    pub fn with_client_timeout(self, client_timeout: Duration) -> Self {
        Self { client_timeout, ..self }
    }
}

impl fmt::Debug for ServerOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ServerOptions")
            .field("api_key", &self.api_key.as_ref().map(|_| "hidden"))
            .field("max_body_bytes", &self.max_body_bytes)
            .field("max_queue", &self.max_queue)
            .field("client_timeout", &self.client_timeout)
            .finish()
    }
}
