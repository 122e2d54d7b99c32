use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, mem};

use libmir_models::Checkpoint;
use libmir_models::text::{TextModel, Tokenizer};
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::backend::Executor;
use libmir_runtime::{Engine, EngineOptions, SessionOptions};
use libmir_server::{Server, ServerOptions};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;
use ureq::http::Request;

use crate::script::{Control, Script};

pub const MODEL: &str = "../../fixtures/text/byte-level";
pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

/// Only a broken server makes a test wait this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// What transformers answers with the model: `raw`, `chat` or `system`.
pub fn expected(kind: &str) -> Value {
    let bytes = fs::read("../../fixtures/text/expected.json").unwrap();
    serde_json::from_slice::<Value>(&bytes).unwrap()["answers"][kind].take()
}

pub fn encode(text: &str) -> Vec<u32> {
    Tokenizer::open(MODEL).unwrap().encode_without_added_tokens(text).unwrap()
}

/// The request for `path` that [`expected`] answers, with `fields` added.
pub fn hello(path: &str, fields: Value) -> Value {
    let mut body = match path {
        CHAT => json!({"messages": [{"role": "user", "content": "Hello there"}]}),
        _ => json!({"prompt": "Hello there"}),
    };
    body["max_tokens"] = 24.into();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A chat that a scripted server answers until the client leaves.
pub fn endless(stream: bool) -> Value {
    hello(CHAT, json!({"max_tokens": null, "stream": stream}))
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let pause = Duration::from_millis(5);
    for _ in 0..PATIENCE.as_millis() / pause.as_millis() {
        if condition() {
            return;
        }
        thread::sleep(pause);
    }
    panic!("the condition never came true");
}

/// The chunks of a stream, which must end properly.
pub fn chunks(text: &str) -> Vec<Value> {
    let events = text.strip_suffix("data: [DONE]\n\n").expect(text).split_terminator("\n\n");
    let events = events.filter(|event| !event.starts_with(':'));
    events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect()
}

/// A copy of the model's folder, in which one file is replaced.
pub fn model_with(file: &str, text: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(MODEL).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    fs::write(folder.path().join(file), text).unwrap();
    folder
}

/// Four sequences of up to 256 tokens, with the tokenizer in `folder`.
pub fn session(checkpoint: &Checkpoint, folder: &str) -> ReferenceSession {
    let model = ReferenceModel::load(checkpoint, |_, _| {}).unwrap();
    let vocabulary = Tokenizer::open(folder).unwrap().vocabulary();
    let sizes = SessionOptions::new().with_capacity(4, 256).with_sampled_vocabulary(vocabulary);
    ReferenceSession::new(&model, sizes).unwrap()
}

/// A server of the model `tiny`. It shuts down when it is dropped.
pub struct Running {
    pub address: SocketAddr,
    stop: Option<oneshot::Sender<()>>,
    thread: JoinHandle<io::Result<()>>,
}

impl Running {
    pub fn reference(options: ServerOptions) -> Self {
        Self::start(session(&Checkpoint::open(MODEL).unwrap(), MODEL), options)
    }

    /// The model's weights with the text files of `folder`.
    pub fn in_folder(folder: &Path) -> Self {
        let session = session(&Checkpoint::open(MODEL).unwrap(), MODEL);
        let engine = Engine::new(session, EngineOptions::new()).unwrap();
        let text = TextModel::open(folder).unwrap();
        Self::serve(Server::new("tiny", text, engine, ServerOptions::new()))
    }

    pub fn scripted(answer: &str, options: ServerOptions) -> (Self, Arc<Mutex<Control>>) {
        let script = Script::new(encode(answer));
        let control = script.control.clone();
        (Self::start(script, options), control)
    }

    pub fn start(executor: impl Executor + Send + 'static, options: ServerOptions) -> Self {
        let engine = Engine::new(executor, EngineOptions::new()).unwrap();
        let server = Server::new("tiny", TextModel::open(MODEL).unwrap(), engine, options);
        Self::serve(server.with_device_memory(|| Some(1234)))
    }

    pub fn serve(server: Server<impl Executor + Send + 'static>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let thread = thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                server.serve(listener.try_into()?, async { drop(stopped.await) }).await
            })
        });
        Self { address, stop: Some(stop), thread }
    }

    pub fn begin_shutdown(&mut self) {
        mem::take(&mut self.stop);
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.begin_shutdown();
        wait_until(|| self.thread.is_finished());
        self.thread.join().unwrap()
    }

    pub fn send(&self, method: &str, path: &str, key: Option<&str>, body: &[u8]) -> (u16, String) {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let mut request = Request::builder().uri(format!("http://{}{path}", self.address));
        if let Some(key) = key {
            request = request.header("authorization", key);
        }
        let mut response = agent.run(request.method(method).body(body).unwrap()).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.send("GET", path, None, b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, String) {
        self.send("POST", path, None, body.to_string().as_bytes())
    }

    pub fn answer(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.post(path, body);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    pub fn stream(&self, path: &str, mut body: Value) -> Vec<Value> {
        body["stream"] = true.into();
        chunks(&self.post(path, &body).1)
    }

    pub fn metric(&self, name: &str) -> u64 {
        let text = self.get("/metrics").1;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.expect(name).parse().unwrap()
    }

    pub fn wait_for(&self, metric: &str, value: u64) {
        wait_until(|| self.metric(metric) == value);
    }

    pub fn wait_for_free_pages(&self) {
        self.wait_for("mir_kv_free_pages", self.metric("mir_kv_pages"));
    }

    /// Sends these bytes, and leaves the connection to the test.
    pub fn connect(&self, bytes: &str) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        BufReader::new(socket)
    }

    /// Starts a chat or a completion over HTTP/1.0, whose response has no chunk marks.
    pub fn open(&self, body: &Value) -> BufReader<TcpStream> {
        self.connect(&request_text("1.0", "", body))
    }
}

/// A whole request, each of whose further `headers` ends in a line break.
pub fn request_text(version: &str, headers: &str, body: &Value) -> String {
    let (path, body) = (if body["prompt"].is_null() { CHAT } else { TEXT }, body.to_string());
    format!("POST {path} HTTP/{version}\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

/// Checks a response's status and the cause in its message, and gives its error.
pub fn error((status, text): (u16, String), expected_status: u16, cause: &str) -> Value {
    let error = serde_json::from_str::<Value>(&text).expect(&text)["error"].take();
    assert_eq!(status, expected_status, "{text}");
    assert!(error["message"].as_str().unwrap().contains(cause), "no `{cause}` in {text}");
    error
}

pub fn content(answer: &Value, index: usize) -> &str {
    answer["choices"][index]["message"]["content"].as_str().unwrap()
}

/// Reads a response up to its body, and gives its status.
pub fn read_head(connection: &mut BufReader<TcpStream>) -> u16 {
    let lines = connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    lines.collect::<Vec<_>>()[0].split(' ').nth(1).unwrap().parse().unwrap()
}
