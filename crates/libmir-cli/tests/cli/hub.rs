//! The Hub's conventions, as `mir` takes them from its environment. `libmir` tests the transfers.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::folder::expected_stdout;
use crate::mock::{Fault, Mock, TOKEN, etag, files_of};
use crate::support::{CHAT_MODEL, Run, mir};

const TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";

struct Hub {
    mock: Mock,
    home: TempDir,
}

impl Hub {
    fn new() -> Self {
        Self { mock: Mock::serve(files_of(CHAT_MODEL)), home: TempDir::new().unwrap() }
    }

    /// The environment is cleared, so that neither a proxy nor the user's cache takes part.
    fn mir(&self, line: &str) -> Command {
        let mut command = mir(&format!("{line} --device cpu --model tiny/model"));
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.mock.endpoint);
        command
    }

    fn hello(&self, flags: &str) -> Command {
        let mut command = self.mir(&format!("generate --max-tokens 24 {flags}"));
        command.arg("Hello there");
        command
    }

    /// Overwrites a file's blob in the default cache.
    fn spoil(&self, file: &str, content: &str) {
        let blobs = self.home.path().join(".cache/huggingface/hub/models--tiny--model/blobs");
        fs::write(blobs.join(etag(file, &files_of(CHAT_MODEL)[file])), content).unwrap();
    }
}

#[track_caller]
fn assert_answers(command: &mut Command) {
    assert_eq!(command.succeeds().0, expected_stdout("chat"));
}

#[test]
fn each_command_fetches_only_what_it_needs() {
    let hub = Hub::new();
    hub.mir("inspect").succeeds();
    assert_eq!(hub.mock.take_downloads(), "config.json");
    hub.mir("logits --tokens 1,2").arg("--out").arg(hub.home.path().join("logits")).succeeds();
    assert_eq!(hub.mock.take_downloads(), WEIGHTS);
    assert_answers(&mut hub.hello(""));
    let text = "chat_template.jinja generation_config.json tokenizer.json tokenizer_config.json";
    assert_eq!(hub.mock.take_downloads(), text);
}

#[test]
fn an_error_page_is_no_template_and_a_spoiled_cache_heals() {
    let hub = Hub::new();
    hub.mock.spoil("GET", TEMPLATE, [Fault::Status(503, ""), Fault::Status(410, "")]);
    hub.hello("").fails_with("cannot download chat_template.jinja");
    assert_answers(&mut hub.hello(""));

    hub.spoil(TEMPLATE, "<h1>503</h1>");
    hub.spoil(WEIGHTS, "half");
    assert!(hub.mir("inspect").succeeds().0.contains("no weight files"));
    hub.hello("").env("HF_HUB_OFFLINE", "1").fails_with("chat_template.jinja is damaged");
    assert_answers(&mut hub.hello(""));
}

#[test]
fn processes_that_start_together_all_succeed_through_a_stall() {
    let hub = Hub::new();
    hub.mock.spoil("GET", WEIGHTS, [Fault::Stall(1000)]);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_answers(hub.hello("").env("HF_HUB_DOWNLOAD_TIMEOUT", "1")));
        }
    });
    let requests = hub.mock.take_requests().into_iter();
    let weights = requests.filter(|it| it.method == "GET" && it.file == WEIGHTS);
    assert_eq!(Vec::from_iter(weights.map(|it| it.offset)), [0, 1000]);
}

#[test]
fn the_cache_serves_offline_and_in_an_outage() {
    let hub = Hub::new();
    hub.hello("").env("HF_HUB_OFFLINE", "1").fails_with("HF_HUB_OFFLINE");
    assert_answers(hub.hello("").env("HF_HUB_OFFLINE", "0"));
    hub.mock.take_requests();
    assert_answers(hub.hello("").env("HF_HUB_OFFLINE", "true"));
    assert!(hub.mock.take_requests().is_empty());
    hub.mock.state().outage = Some(503);
    assert!(hub.hello("").succeeds().1.starts_with("using the cached tiny/model"));
}

#[test]
fn a_revision_is_fetched_in_place_of_main() {
    let hub = Hub::new();
    hub.mock.publish("v1", files_of(CHAT_MODEL));
    hub.mock.publish("main", Default::default());
    assert_answers(&mut hub.hello("--revision v1"));
    hub.mir("inspect --revision v1").succeeds();
    hub.hello("--revision v2").fails_with("no revision `v2`");
    hub.hello("").fails_with("there is no folder tiny/model");
}

#[test]
fn the_token_comes_from_its_variable_or_its_file() {
    let hub = Hub::new();
    hub.mock.state().needs_token = true;
    hub.mir("inspect").fails_with("HF_TOKEN");
    hub.mir("inspect").env("HF_TOKEN", TOKEN).env("HF_HUB_CACHE", "~/first").succeeds();
    assert!(hub.home.path().join("first/models--tiny--model").is_dir());

    fs::write(hub.home.path().join("token"), format!("{TOKEN}\r\n")).unwrap();
    let mut inspect = hub.mir("inspect");
    inspect.env("HF_HOME", hub.home.path()).env("HF_TOKEN", "");
    inspect.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").fails_with("HF_TOKEN");
    inspect.env_remove("HF_HUB_DISABLE_IMPLICIT_TOKEN").succeeds();
    assert!(hub.home.path().join("hub/models--tiny--model").is_dir());
}

#[test]
fn a_proxy_is_for_its_own_scheme_and_for_hosts_that_are_not_exempt() {
    let hub = Hub::new();
    hub.mir("inspect").env("http_proxy", "gopher://127.0.0.1").fails_with("the proxy is invalid");
    let (other, exempt) = (Mock::serve(Default::default()), ("no_proxy", "127.0.0.1"));
    hub.mir("inspect").env("https_proxy", &other.endpoint).succeeds();
    let (_, notes) = hub.mir("inspect").envs([("http_proxy", &*other.endpoint), exempt]).succeeds();
    assert_eq!(notes, "");
}
