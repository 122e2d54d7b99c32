use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

/// Where the Hub and its cache are, and how to talk to it.
#[derive(Clone)]
pub struct Hub {
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    /// Where files are recorded as checked if the cache is read-only.
    pub(super) assets: Option<PathBuf>,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) http_proxy: Option<String>,
    pub(super) https_proxy: Option<String>,
    /// For all of a request for a file's size and checksum.
    pub(super) check_timeout: Duration,
    /// For each silence in a download.
    pub(super) stall_timeout: Duration,
    pub(super) first_pause: Duration,
}

impl Hub {
    /// The Hub at `endpoint`, with its cache in this folder, and with no token or proxy.
    pub fn new(endpoint: impl Into<String>, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.into(),
            cache: cache.into(),
            assets: None,
            token: None,
            offline: false,
            http_proxy: None,
            https_proxy: None,
            check_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(10),
            first_pause: Duration::from_millis(500),
        }
    }

    /// The Hub that Python's `huggingface_hub` would use: it reads the same variables, and the token
    /// that `hf auth login` has stored.
    pub fn from_env() -> Self {
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| expand("~/.cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let in_home = |names: &[&str], default| path(names).unwrap_or_else(|| home.join(default));
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let hub = Self::new(endpoint, in_home(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| trimmed(&fs::read_to_string(in_home(&["HF_TOKEN_PATH"], "token")).ok()?));
        Self {
            assets: Some(in_home(&["HF_ASSETS_CACHE"], "assets")),
            token: token.filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            http_proxy: text(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
            https_proxy: text(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            check_timeout: seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(hub.check_timeout),
            stall_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(hub.stall_timeout),
            ..hub
        }
    }

    /// Sends this token to the endpoint, and to no host that it redirects to.
    #[must_use]
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Uses the cache alone.
    #[must_use]
    pub fn with_offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// How long the Hub may be silent before a request fails. Default: 10 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { check_timeout: timeout, stall_timeout: timeout, ..self }
    }

    /// The pause before the first retry, which doubles for each further one. Default: 0.5 s.
    #[must_use]
    pub fn with_first_pause(self, first_pause: Duration) -> Self {
        Self { first_pause, ..self }
    }
}

/// Leaves out all that may hold a secret.
impl fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Hub")
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

/// The first of these variables that is set and not blank.
fn text(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| trimmed(&env::var(name).ok()?))
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

fn path(names: &[&str]) -> Option<PathBuf> {
    let value = names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?;
    Some(value.to_str().map_or_else(|| PathBuf::from(&value), expand))
}

fn expand(path: &str) -> PathBuf {
    shellexpand::full(path).unwrap_or_else(|_| shellexpand::tilde(path)).as_ref().into()
}

fn is_on(names: &[&str]) -> bool {
    text(names).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn seconds(name: &str) -> Option<Duration> {
    let seconds: u32 = text(&[name])?.parse().ok()?;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}
