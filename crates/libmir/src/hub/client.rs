//! Single requests to the Hub, for the files of one model.

use std::io::Read;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};
use url::Url;

use super::error::{HubError, Result};
use super::names::{ModelId, is_word};
use super::retry::Failure;
use super::settings::Hub;
use super::shards::Names;

/// Stands for a file's name while the list of them is fetched.
pub const FILE_LIST: &str = "the list of files";
const MAX_REDIRECTS: usize = 10;
const COMMIT: &str = "x-repo-commit";
const ERROR_CODE: &str = "x-error-code";
const NO_REVISION: &str = "RevisionNotFound";
/// These describe the file itself, in a redirect to where it is stored.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

pub struct Client<'a> {
    hub: &'a Hub,
    id: ModelId<'a>,
    endpoint: Url,
    agent: Agent,
}

/// What the Hub says of a file.
pub enum Listing {
    Present(Remote),
    /// `is_final` if the Hub itself says so, and not some proxy that lacks the file for now.
    Absent {
        is_final: bool,
    },
}

pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

/// What the Hub says of a revision.
pub struct Contents {
    pub commit: Option<String>,
    pub names: Names,
}

/// A file's bytes from `start` to its end.
pub struct Tail<R> {
    pub start: u64,
    pub length: Option<u64>,
    pub bytes: R,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: ModelId<'a>) -> Result<Self> {
        let endpoint = Url::parse(&hub.endpoint).ok();
        let endpoint = (endpoint.filter(|url| matches!(url.scheme(), "http" | "https")))
            .ok_or_else(|| HubError::setting("HF_ENDPOINT", "it is not an http or https URL"))?;
        if !hub.token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()) {
            return Err(HubError::setting("HF_TOKEN", "it has a character that no token has"));
        }
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("libmir/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .timeout_resolve(Some(hub.stall_timeout))
            .timeout_connect(Some(hub.stall_timeout))
            .timeout_per_read(Some(hub.stall_timeout))
            .timeout_per_write(Some(hub.stall_timeout));
        Ok(Self { hub, id, endpoint, agent: config.build().new_agent() })
    }

    pub fn list(&self, revision: &str, file: &str) -> Result<Listing, Failure> {
        let response = self.follow(&Method::HEAD, self.file_url(revision, file), 0)?;
        let (status, headers) = (response.status(), response.headers());
        if status == StatusCode::NOT_FOUND {
            return match header(headers, ERROR_CODE) {
                Some(NO_REVISION) => Err(HubError::NoRevision(revision.into()).into()),
                Some("RepoNotFound") => Err(HubError::NoModel.into()),
                _ => Ok(Listing::Absent { is_final: headers.contains_key(COMMIT) }),
            };
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(refusal(&response, file));
        }
        let word = |value: Option<&str>, name| {
            let cause = format!("the answer has no valid {name}, so it is not from a Hub");
            value.filter(|it| is_word(it)).map(String::from).ok_or(HubError::transfer(file, cause))
        };
        let etag = header(headers, LINKED_ETAG).or(header(headers, "etag"));
        let own_size = number(headers, "content-length").filter(|_| status.is_success());
        Ok(Listing::Present(Remote {
            commit: word(header(headers, COMMIT), "X-Repo-Commit")?,
            etag: word(etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')), "ETag")?,
            size: number(headers, LINKED_SIZE).or(own_size),
        }))
    }

    /// Asks for a file from `offset` on. A server may send all of it instead.
    pub fn get(&self, commit: &str, file: &str, offset: u64) -> Result<Tail<impl Read>, Failure> {
        let response = self.follow(&Method::GET, self.file_url(commit, file), offset)?;
        let range = header(response.headers(), "content-range").unwrap_or_default();
        let start = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {offset}-")) => offset,
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => {
                return self.get(commit, file, 0);
            }
            _ => return Err(refusal(&response, file)),
        };
        let length = number(response.headers(), "content-length");
        Ok(Tail { start, length, bytes: response.into_body().into_reader() })
    }

    /// A revision's commit and the names of its files, or neither from a mirror that has no such list.
    pub fn contents(&self, revision: &str) -> Result<Contents, Failure> {
        let url = self.url(["api", "models", self.id.owner, self.id.name, "revision", revision]);
        let mut response = self.follow(&Method::GET, url, 0)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => {
                return match header(response.headers(), ERROR_CODE) {
                    Some(NO_REVISION) => Err(HubError::NoRevision(revision.into()).into()),
                    _ => Ok(Contents { commit: None, names: Names::new() }),
                };
            }
            _ => return Err(refusal(&response, FILE_LIST)),
        }
        let body = response.body_mut().read_to_vec().map_err(Failure::passing)?;
        let model: Value = serde_json::from_slice(&body).map_err(Failure::passing)?;
        let files = model["siblings"].as_array().into_iter().flatten();
        Ok(Contents {
            commit: model["sha"].as_str().filter(|it| is_word(it)).map(String::from),
            names: files.filter_map(|file| file["rfilename"].as_str().map(String::from)).collect(),
        })
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        let model = [self.id.owner, self.id.name, "resolve", revision];
        self.url(model.into_iter().chain(file.split('/')))
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// Follows redirects, and keeps what each says of the file. A `HEAD` stops where the Hub hands
    /// over to storage, whose etag is not the file's checksum.
    fn follow(
        &self,
        method: &Method,
        mut url: Url,
        offset: u64,
    ) -> Result<Response<Body>, Failure> {
        let mut said = HeaderMap::new();
        for _ in 0..=MAX_REDIRECTS {
            let mut response = self.send(method, &url, offset)?;
            for name in [COMMIT, LINKED_ETAG, LINKED_SIZE] {
                if let Some(value) = response.headers().get(name) {
                    said.entry(name).or_insert(value.clone());
                }
            }
            let location = header(response.headers(), "location");
            let is_described = |next: &Url| {
                method == Method::HEAD && next.origin() != url.origin() && said.contains_key(COMMIT)
            };
            match location.filter(|_| response.status().is_redirection()).map(|to| url.join(to)) {
                Some(Ok(next)) if !is_described(&next) => url = next,
                _ => {
                    response.headers_mut().extend(said);
                    return Ok(response);
                }
            }
        }
        Err(HubError::Redirects.into())
    }

    fn send(&self, method: &Method, url: &Url, offset: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        if let Some(token) = &self.hub.token
            && url.origin() == self.endpoint.origin()
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let request = request.body(()).map_err(Failure::passing)?;
        let is_exempt = Proxy::try_from_env().is_some_and(|it| it.is_no_proxy(request.uri()));
        let proxy =
            if url.scheme() == "http" { &self.hub.http_proxy } else { &self.hub.https_proxy };
        let proxy = proxy.as_deref().filter(|_| !is_exempt).map(Proxy::new).transpose();
        let mut config = (self.agent.configure_request(request))
            .proxy(proxy.map_err(|error| HubError::setting("the proxy", error))?);
        if method == Method::HEAD {
            config = config.timeout_global(Some(self.hub.check_timeout));
        }
        let host = url.host_str().unwrap_or_default();
        (self.agent.run(config.build()))
            .map_err(|error| Failure::passing(format_args!("no answer from {host} ({error})")))
    }
}

fn refusal(response: &Response<Body>, file: &str) -> Failure {
    let (status, headers) = (response.status(), response.headers());
    let cause = format!("the server answers {status}");
    match status.as_u16() {
        status @ (401 | 403) => HubError::Denied { status }.into(),
        408 | 429 | 500.. => {
            // The Hub's own form is `"resolvers";r=0;t=55`: requests left, and seconds to wait.
            let limit = header(headers, "ratelimit").and_then(|it| it.split_once(";r=0;t="));
            let seconds = number(headers, "retry-after").or_else(|| limit?.1.parse().ok());
            Failure::Passing { cause, pause: Duration::from_secs(seconds.unwrap_or(0)) }
        }
        _ => HubError::transfer(file, cause).into(),
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    header(headers, name)?.parse().ok()
}
