//! A stand-in for the Hub, which serves `tiny/model` and misbehaves on demand.
//!
//! Like the Hub it redirects each request: for a small file within its own host, and for weights to
//! a storage host, which is a second port.

#![allow(dead_code, reason = "the tests of `mir` use a part of it")]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const TOKEN: &str = "test-token";

pub type Files = BTreeMap<String, Vec<u8>>;

/// What one request gets in place of its answer.
pub enum Fault {
    /// An error page with this status, and these header lines.
    Status(u16, &'static str),
    /// This body, with status 200 and its own length.
    Body(Vec<u8>),
    /// So many bytes of the body, and then the connection closes.
    Cut(usize),
    /// So many bytes of the body, and then silence.
    Stall(usize),
    /// No answer at all.
    Silence,
    /// The whole file, whatever range was asked for.
    IgnoreRange,
    /// The right answer, once this is signalled or dropped.
    Wait(Receiver<()>),
}

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub method: String,
    pub file: String,
    pub offset: usize,
    pub has_token: bool,
    pub at_storage: bool,
    /// Whether it follows a redirect.
    pub is_second: bool,
}

#[derive(Default)]
pub struct State {
    pub commits: HashMap<String, Files>,
    pub refs: HashMap<String, String>,
    pub needs_token: bool,
    /// Every request gets this status.
    pub outage: Option<u16>,
    /// Etags are no checksums, and a 404 does not name its commit.
    pub is_mirror: bool,
    pub log: Vec<Seen>,
    faults: HashMap<(String, String), VecDeque<Fault>>,
    storage: String,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn files_of(folder: &str) -> Files {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries
        .map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap()))
        .collect()
}

pub fn etag(file: &str, content: &[u8]) -> String {
    let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    let hash = match is_large(file) {
        true => digest(&SHA256, content),
        false => digest(&SHA1_FOR_LEGACY_USE_ONLY, &object),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_large(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}

impl Mock {
    pub fn serve(files: Files) -> Self {
        let state = Arc::default();
        let mock = Self { endpoint: listen(&state, false), state };
        mock.state().storage = listen(&mock.state, true);
        mock.publish("main", files);
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Moves a branch to a new commit, and gives that.
    pub fn publish(&self, branch: &str, files: Files) -> String {
        let mut state = self.state();
        let commit = format!("{:040x}", 0xc0 + state.commits.len());
        state.commits.insert(commit.clone(), files);
        state.refs.insert(branch.into(), commit.clone());
        commit
    }

    /// Spoils the next requests for a file: a `HEAD` at the Hub, and a `GET` where the bytes are.
    pub fn spoil(&self, method: &str, file: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.insert((method.into(), file.into()), faults.into_iter().collect());
    }

    /// The requests since the last call, without those that followed redirects.
    pub fn take_requests(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state().log).into_iter().filter(|it| !it.is_second).collect()
    }

    /// The files of the `GET`s since the last call, in order of name.
    pub fn take_downloads(&self) -> String {
        let requests = self.take_requests().into_iter().filter(|it| it.method == "GET");
        let mut files: Vec<_> = requests.map(|it| it.file).collect();
        files.sort();
        files.join(" ")
    }
}

fn listen(state: &Arc<Mutex<State>>, at_storage: bool) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(state));
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            let state = Arc::clone(&state);
            thread::spawn(move || converse(stream, &state, at_storage));
        }
    });
    url
}

struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Answer {
    fn page(status: u16, headers: impl Into<String>) -> Self {
        Self { status, headers: headers.into(), body: format!("<h1>{status}</h1>").into() }
    }
}

fn converse(mut stream: TcpStream, state: &Mutex<State>, at_storage: bool) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else {
        panic!("{lines:?}")
    };
    let [_, owner, name, route, revision, file] = path.splitn(6, '/').collect::<Vec<_>>()[..]
    else {
        panic!("{path}")
    };
    let mut seen = Seen {
        method: method.into(),
        file: file.into(),
        offset: header("range: bytes=").map_or(0, |it| it.trim_end_matches('-').parse().unwrap()),
        has_token: header("authorization: Bearer ") == Some(TOKEN),
        at_storage,
        is_second: route != "resolve",
    };

    let mut state = state.lock().unwrap();
    state.log.push(seen.clone());
    let faults = state.faults.get_mut(&(method.into(), file.into()));
    let fault =
        faults.filter(|_| seen.is_second == (method == "GET")).and_then(VecDeque::pop_front);
    if let Some(Fault::IgnoreRange) = fault {
        seen.offset = 0;
    }
    let answer = match (&fault, owner, name) {
        (Some(Fault::Status(status, headers)), ..) => Answer::page(*status, *headers),
        (Some(Fault::Body(body)), ..) => Answer { body: body.clone(), ..Answer::page(200, "") },
        (_, "api", "models") => state.list(file.trim_start_matches("revision/")),
        (_, "tiny", "model") => state.answer(&seen, &revision.replace("%2F", "/")),
        _ => Answer::page(404, "X-Error-Code: RepoNotFound\r\n"),
    };
    drop(state);

    let Answer { status, headers, body } = answer;
    let (length, close) = (body.len(), "Connection: close\r\n");
    let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\n{close}\r\n");
    let whole = [head.as_bytes(), if method == "HEAD" { &[] } else { &body }].concat();
    match fault {
        Some(Fault::Cut(bytes)) => return stream.write_all(&whole[..head.len() + bytes]),
        Some(Fault::Stall(bytes)) => stream.write_all(&whole[..head.len() + bytes])?,
        Some(Fault::Silence) => {}
        Some(Fault::Wait(signal)) => {
            let _ = signal.recv();
            stream.write_all(&whole)?;
        }
        _ => stream.write_all(&whole)?,
    }
    stream.read_to_end(&mut Vec::new()).map(drop)
}

impl State {
    fn list(&self, revision: &str) -> Answer {
        if let Some(status) = self.outage {
            return Answer::page(status, "");
        }
        let commit = self.refs.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else {
            return Answer::page(404, "X-Error-Code: RevisionNotFound\r\n");
        };
        let files = Vec::from_iter(files.keys().map(|file| json!({"rfilename": file})));
        let body = json!({"sha": commit, "siblings": files}).to_string().into();
        Answer { body, ..Answer::page(200, "") }
    }

    fn answer(&self, seen: &Seen, revision: &str) -> Answer {
        let Seen { file, offset, .. } = seen;
        if let Some(status) = self.outage {
            return Answer::page(status, "");
        }
        if self.needs_token && !seen.has_token && !seen.at_storage {
            return Answer::page(401, "X-Error-Code: GatedRepo\r\n");
        }
        let commit = self.refs.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else {
            return Answer::page(404, "X-Error-Code: RevisionNotFound\r\n");
        };
        let named = format!("X-Repo-Commit: {commit}\r\n");
        let Some(content) = files.get(file) else {
            return Answer::page(404, if self.is_mirror { "" } else { &named });
        };
        let (size, etag) = (content.len(), etag(file, content));
        let etag =
            if self.is_mirror { format!("W/\"{}\"", &etag[..12]) } else { format!("\"{etag}\"") };
        let stored = format!("/tiny/model/stored/{commit}/{file}");
        match (seen.is_second, is_large(file)) {
            (false, false) => Answer::page(307, format!("{named}Location: {stored}\r\n")),
            (false, true) => {
                let linked = format!("X-Linked-Etag: {etag}\r\nX-Linked-Size: {size}\r\n");
                Answer::page(302, format!("{named}{linked}Location: {}{stored}\r\n", self.storage))
            }
            (true, _) if *offset > 0 => {
                let headers = format!("Content-Range: bytes {offset}-{}/{size}\r\n", size - 1);
                Answer { status: 206, headers, body: content[*offset..].into() }
            }
            (true, _) => {
                Answer { status: 200, headers: format!("ETag: {etag}\r\n"), body: content.clone() }
            }
        }
    }
}
