//! The flags that say who may ask the server, and for how much.

use clap::ValueEnum;
use libmir_server::{CacheSharing, ServerOptions};

#[derive(clap::Args)]
pub struct ClientArgs {
    /// What requests must bear, as `Authorization: Bearer KEY` or in `x-api-key`. For several keys,
    /// repeat it or give one a line
    #[arg(long, value_name = "KEY", env = "MIR_API_KEY", hide_env_values = true)]
    #[arg(value_parser = keys)]
    api_key: Vec<String>,
    /// Let the pages of this origin use the API from a browser, or all pages for *. May be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Which requests reuse each other's cached prompts, and so can learn them
    #[arg(long, value_name = "WHO", default_value = "user")]
    cache_sharing: Sharing,
    /// The requests that may wait beside a full batch. Further ones get 429
    #[arg(long, value_name = "N", default_value_t = ServerOptions::new().max_queue)]
    max_queue: usize,
    /// The largest request body, as in 512KiB. A larger one gets 413
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    max_body: usize,
    /// The memory for the prompts and images that run or wait. A request may take half
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size)]
    prompt_memory: usize,
    /// The memory for answers that are not streamed. A request may take half
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    answer_memory: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sharing {
    /// Those with the same key, `user` and `cache_salt`
    User,
    /// Those with the same key and `cache_salt`
    Key,
    /// Those with the same `cache_salt`, or none
    All,
}

impl ClientArgs {
    pub fn options(&self) -> ServerOptions {
        let options = ServerOptions::new()
            .with_cache_sharing(match self.cache_sharing {
                Sharing::User => CacheSharing::User,
                Sharing::Key => CacheSharing::Key,
                Sharing::All => CacheSharing::All,
            })
            .with_max_queue(self.max_queue)
            .with_max_body_bytes(self.max_body)
            .with_prompt_memory(self.prompt_memory)
            .with_answer_memory(self.answer_memory);
        let options = self.allow_origin.iter().fold(options, ServerOptions::with_allowed_origin);
        let keys = self.api_key.iter().flat_map(|text| lines(text));
        keys.fold(options, ServerOptions::with_api_key)
    }
}

/// A blank value would leave the server open.
fn keys(text: &str) -> Result<String, &'static str> {
    lines(text).next().map(|_| text.into()).ok_or("a key must not be empty")
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|key| !key.is_empty())
}

fn size(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::parse_size(text).map(|bytes| bytes as usize)
}
