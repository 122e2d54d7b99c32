use std::fmt;
use std::time::Duration;

/// Which requests reuse each other's cached pages. A hit shows in `usage` and in latency, so they
/// can learn each other's prompts. Requests that differ in `cache_salt` never do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheSharing {
    /// Those with the same credential, and the same `user` or `safety_identifier`.
    #[default]
    User,
    /// Those with the same credential.
    Key,
    /// All of them.
    All,
}

/// A [`Server`](crate::Server)'s keys and limits.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerOptions {
    /// If there are any, a request to the API must bear one, as `Authorization: Bearer KEY` or in
    /// `x-api-key`. Default: none.
    pub api_keys: Vec<String>,
    /// The origins whose pages a browser lets use the API, such as `https://chat.example`, or `*` for all.
    /// Default: none.
    pub allowed_origins: Vec<String>,
    /// Default: [`CacheSharing::User`].
    pub cache_sharing: CacheSharing,
    /// A larger body gets 413. Default: 16 MiB.
    pub max_body_bytes: usize,
    /// The answers that may wait beside a full batch. Further requests get 429. Default: 512.
    pub max_queue: usize,
    /// The bytes of the tokens, images and settings of all requests that run or wait. One request
    /// may take half. Default: 512 MiB.
    pub prompt_memory: usize,
    /// The bytes of all answers that are not streamed, until they are sent. One request may take
    /// half. Default: 256 MiB.
    pub answer_memory: usize,
    /// How long a client may take to send its headers, to send its body, or to take more of a
    /// response. An idle connection is closed after the same time. Default: 60 s.
    pub client_timeout: Duration,
    /// A stream that has been silent for this long gets a comment. Default: 10 s.
    pub keep_alive: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            allowed_origins: Vec::new(),
            cache_sharing: CacheSharing::default(),
            max_body_bytes: 16 << 20,
            max_queue: 512,
            prompt_memory: 512 << 20,
            answer_memory: 256 << 20,
            client_timeout: Duration::from_secs(60),
            keep_alive: Duration::from_secs(10),
        }
    }
}

impl ServerOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds to [`api_keys`](Self::api_keys).
    #[must_use]
    pub fn with_api_key(mut self, api_key: impl Into<String>) -> Self {
        self.api_keys.push(api_key.into());
        self
    }

    /// Adds to [`allowed_origins`](Self::allowed_origins).
    #[must_use]
    pub fn with_allowed_origin(mut self, origin: impl Into<String>) -> Self {
        self.allowed_origins.push(origin.into());
        self
    }

    /// Sets [`cache_sharing`](Self::cache_sharing).
    #[must_use]
    pub fn with_cache_sharing(self, cache_sharing: CacheSharing) -> Self {
        Self { cache_sharing, ..self }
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

    /// Sets [`prompt_memory`](Self::prompt_memory).
    #[must_use]
    pub fn with_prompt_memory(self, prompt_memory: usize) -> Self {
        Self { prompt_memory, ..self }
    }

    /// Sets [`answer_memory`](Self::answer_memory).
    #[must_use]
    pub fn with_answer_memory(self, answer_memory: usize) -> Self {
        Self { answer_memory, ..self }
    }

    /// Sets [`client_timeout`](Self::client_timeout).
    #[must_use]
    pub fn with_client_timeout(self, client_timeout: Duration) -> Self {
        Self { client_timeout, ..self }
    }

    /// Sets [`keep_alive`](Self::keep_alive).
    #[must_use]
    pub fn with_keep_alive(self, keep_alive: Duration) -> Self {
        Self { keep_alive, ..self }
    }
}

impl fmt::Debug for ServerOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ServerOptions")
            .field("api_keys", &format_args!("{} hidden", self.api_keys.len()))
            .field("allowed_origins", &self.allowed_origins)
            .field("cache_sharing", &self.cache_sharing)
            .field("max_body_bytes", &self.max_body_bytes)
            .field("max_queue", &self.max_queue)
            .field("prompt_memory", &self.prompt_memory)
            .field("answer_memory", &self.answer_memory)
            .field("client_timeout", &self.client_timeout)
            .field("keep_alive", &self.keep_alive)
            .finish()
    }
}
