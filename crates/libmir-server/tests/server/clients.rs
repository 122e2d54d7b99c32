//! Clients that leave, dawdle or crowd in, and a server that shuts down.

use std::io::{BufRead, Read, Write, read_to_string};
use std::net::TcpStream;
use std::time::Duration;

use libmir_server::ServerOptions;
use serde_json::json;

use crate::support::{CHAT, Running, chunks, endless, hello, read_head, request_text, wait_until};

#[test]
fn a_closed_connection_frees_its_pages() {
    let (server, _) = Running::scripted("a", ServerOptions::new());
    for (round, stream) in [(1, true), (2, false)] {
        let mut body = endless(stream);
        body["n"] = 2.into();
        let connection = server.open(&body);
        server.wait_for("mir_running", 2);
        assert!(server.metric("mir_kv_free_pages") < server.metric("mir_kv_pages"));
        drop(connection);
        server.wait_for_free_pages();
        assert_eq!(server.metric("mir_cancelled_total"), 2 * round);
    }
    server.finish().unwrap();
}

#[test]
fn a_client_that_closes_behind_further_bytes_is_cancelled() {
    let (server, _) = Running::scripted("a", ServerOptions::new());
    let request = request_text("1.1", "", &endless(false));
    for rest in ["\r\n", "GET /health HTTP/1.1\r\n\r\n", &request, &"x".repeat(20_000)] {
        for (at_once, later) in [(rest, ""), ("", rest), (rest, rest)] {
            let mut connection = server.connect(&format!("{request}{at_once}"));
            server.wait_for("mir_running", 1);
            connection.get_mut().write_all(later.as_bytes()).unwrap();
            drop(connection);
            server.wait_for_free_pages();
        }
    }
    assert_eq!(server.metric("mir_cancelled_total"), 12);
}

#[test]
fn requests_that_follow_each_other_on_a_connection_are_all_answered() {
    let (server, _) = Running::scripted("a", ServerOptions::new());
    let [first, last] = ["", "connection: close\r\n"]
        .map(|headers| request_text("1.1", headers, &hello(CHAT, json!({}))));
    let responses = read_to_string(server.connect(&format!("{first}\r\n{first}{last}"))).unwrap();
    assert_eq!(responses.matches(&"a".repeat(24)).count(), 3, "{responses}");
}

#[test]
fn a_stream_that_waits_gets_comments_and_a_long_step_shows_in_the_metrics() {
    assert!(ServerOptions::new().keep_alive <= Duration::from_secs(15));
    let options = ServerOptions::new().with_keep_alive(Duration::from_millis(20));
    let (server, control) = Running::scripted("a", options);
    control.lock().unwrap().stalls = true;
    let body = hello(CHAT, json!({"stream": true}));
    let running = server.open(&body);
    server.wait_for("mir_running", 1);
    let queued = server.open(&body);
    server.wait_for("mir_waiting", 1);

    let streams = [running, queued].map(|mut stream| {
        assert_eq!(read_head(&mut stream), 200);
        let lines: Vec<_> = stream.by_ref().lines().take(6).map(Result::unwrap).collect();
        assert_eq!(lines, [": keep-alive", ""].repeat(3));
        stream
    });
    control.lock().unwrap().stalls = false;
    for stream in streams {
        assert_eq!(chunks(&read_to_string(stream).unwrap()).len(), 26);
    }
}

#[test]
fn a_full_queue_gets_429_until_a_waiting_client_leaves() {
    let (server, _) = Running::scripted("a", ServerOptions::new().with_max_queue(1));
    let _running = [server.open(&endless(true)), server.open(&endless(false))];
    server.wait_for("mir_running", 2);
    let ask = |n| server.post(CHAT, &hello(CHAT, json!({"n": n})));
    assert_eq!([ask(2).0, ask(4).0], [429, 400]);

    let waiting = server.open(&endless(false));
    server.wait_for("mir_waiting", 1);
    let (status, text) = ask(1);
    assert!(status == 429 && text.contains("at most 3 answers"), "{text}");
    assert_eq!(server.get("/health").0, 200);
    drop(waiting);
    server.wait_for("mir_waiting", 0);
    assert_eq!(read_head(&mut server.open(&endless(true))), 200);
}

#[test]
fn a_client_that_reads_nothing_is_dropped_and_holds_up_nobody() {
    let (server, control) = Running::scripted("a", ServerOptions::new());
    control.lock().unwrap().step_time = Duration::ZERO;
    let mut stalled = server.open(&endless(true));
    assert_eq!(read_head(&mut stalled), 200);
    server.answer(CHAT, &hello(CHAT, json!({})));
    server.wait_for("mir_cancelled_total", 1);
    server.wait_for_free_pages();
    let last = chunks(&read_to_string(stalled).unwrap()).pop().unwrap();
    assert_eq!(last["error"]["message"], "the client fell more than 4096 tokens behind");
}

#[test]
fn a_client_that_stops_sending_is_cut_off() {
    let options = ServerOptions::new().with_client_timeout(Duration::from_millis(200));
    let (server, _) = Running::scripted("a", options);
    let mut in_head = server.connect(&format!("POST {CHAT} HTTP/1.1\r\ncontent-"));
    let mut in_body =
        server.connect(&format!("POST {CHAT} HTTP/1.1\r\ncontent-length: 9\r\n\r\n{{"));
    assert_eq!(read_head(&mut in_body), 408);
    assert_eq!(in_head.read(&mut [0]).unwrap(), 0);
}

#[test]
fn shutdown_finishes_running_requests_and_takes_no_more() {
    let (mut server, control) = Running::scripted("a", ServerOptions::new());
    control.lock().unwrap().step_time = Duration::from_millis(50);
    let _idle = server.connect("");
    let mut running = server.open(&hello(CHAT, json!({"max_tokens": 2000, "stream": true})));
    assert_eq!(read_head(&mut running), 200);
    server.begin_shutdown();
    wait_until(|| TcpStream::connect(server.address).is_err());
    control.lock().unwrap().step_time = Duration::ZERO;
    assert_eq!(chunks(&read_to_string(running).unwrap()).len(), 2002);
    server.finish().unwrap();
}
