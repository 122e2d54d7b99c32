//! Downloads, from a stand-in for the Hub on the loopback interface.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use tempfile::TempDir;
use tiny_http::{Header, Method, Request, Response, Server};

use crate::folder::{Folder, expected_stdout};
use crate::support::{CHAT_MODEL, LLAMA, Run, mir};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves a folder as `tiny/model`, to those with the token.
struct Hub {
    server: Arc<Server>,
    /// The method and file name of each request.
    log: Arc<Mutex<Vec<(Method, String)>>>,
    home: TempDir,
}

impl Hub {
    fn serve(model: Folder) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let hub =
            Self { server: server.clone(), log: Arc::default(), home: TempDir::new().unwrap() };
        let log = hub.log.clone();
        thread::spawn(move || {
            for request in server.incoming_requests() {
                let file = request.url().splitn(6, '/').last().unwrap().to_owned();
                log.lock().unwrap().push((request.method().clone(), file.clone()));
                respond(request, &model.path().join(file));
            }
        });
        hub
    }

    /// The environment is cleared, so that neither a proxy nor the user's cache takes part.
    fn mir(&self, line: &str) -> Command {
        let mut command = mir(&format!("{line} --device cpu"));
        command.env_clear().env("HF_HOME", self.home.path()).env("HF_TOKEN", "test-token");
        command.env("HF_ENDPOINT", format!("http://{}", self.server.server_addr()));
        command
    }

    /// The files downloaded since the last call, in order of name.
    fn take_downloads(&self) -> Vec<String> {
        let log = std::mem::take(&mut *self.log.lock().unwrap());
        let downloads = log.into_iter().filter(|(method, _)| *method == Method::Get);
        let mut files: Vec<_> = downloads.map(|(_, file)| file).collect();
        files.sort();
        files
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn respond(request: Request, path: &Path) {
    let has_token = request.headers().iter().any(|header| header.value == "Bearer test-token");
    let (status, content) = match fs::read(path) {
        _ if !has_token => (401, Vec::new()),
        Ok(content) if request.url().starts_with("/tiny/model/resolve/") => (200, content),
        _ => (404, Vec::new()),
    };
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&content);
    let response = Response::from_data(content)
        .with_status_code(status)
        .with_chunked_threshold(usize::MAX)
        .with_header(Header::from_bytes("ETag", format!("\"{hash:x}\"")).unwrap())
        .with_header(Header::from_bytes("X-Repo-Commit", COMMIT).unwrap());
    request.respond(response).unwrap();
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let hub = Hub::serve(Folder::copy(CHAT_MODEL).with("consolidated.safetensors", "a copy"));
    let generate = || {
        let mut command = hub.mir("generate --model tiny/model --max-tokens 24");
        assert_eq!(command.arg("Hello there").succeeds().0, expected_stdout("chat"));
    };
    hub.mir("inspect --model tiny/model").succeeds();
    assert_eq!(hub.take_downloads(), ["config.json"]);

    generate();
    let files = "chat_template.jinja generation_config.json model.safetensors \
                 tokenizer.json tokenizer_config.json";
    assert_eq!(hub.take_downloads().join(" "), files);

    generate();
    assert_eq!(*hub.log.lock().unwrap(), []);
}

#[test]
fn shards_are_those_that_the_index_names() {
    let hub = Hub::serve(Folder::copy("../../fixtures/models/mistral-sharded"));
    let out = hub.home.path().join("logits.safetensors");
    hub.mir("logits --model tiny/model --tokens 1,2").arg("--out").arg(out).succeeds();
    let shards =
        (1..=3).map(|n| format!("model-0000{n}-of-00003.safetensors ")).collect::<String>();
    let files = format!("config.json {shards}model.safetensors.index.json");
    assert_eq!(hub.take_downloads().join(" "), files);
}

#[test]
fn modelopts_own_settings_are_fetched_with_the_config() {
    let model = Folder::copy("../../fixtures/models/modelopt-nvfp4")
        .edit("config.json", |config| config["quantization_config"] = serde_json::Value::Null);
    let hub = Hub::serve(model);
    assert!(hub.mir("inspect --model tiny/model").succeeds().0.contains("nvfp4"));
    assert_eq!(hub.take_downloads(), ["config.json", "hf_quant_config.json"]);
}

#[test]
fn a_model_that_cannot_be_had_or_run_is_refused_before_its_weights() {
    let mamba = Folder::copy(LLAMA).edit("config.json", |c| c["model_type"] = "mamba".into());
    let hub = Hub::serve(mamba);
    hub.mir("bench --model tiny/typo").fails_with("there is no folder tiny/typo");
    hub.mir("bench --model tiny/model").env_remove("HF_TOKEN").fails_with("Authentication");
    hub.mir("bench --model tiny/model").fails_with("mamba");
    assert_eq!(hub.take_downloads(), ["config.json"]);
}

#[test]
fn an_index_cannot_name_a_file_outside_the_model() {
    let index = r#"{"weight_map": {"lm_head.weight": "../other.safetensors"}}"#;
    let hub = Hub::serve(Folder::copy(LLAMA).with("model.safetensors.index.json", index));
    hub.mir("bench --model tiny/model").fails_with("outside the model's folder");
}
