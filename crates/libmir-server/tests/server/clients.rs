//! Clients that leave, dawdle or crowd in, and a server that shuts down.

use std::io::{Read, read_to_string};
use std::net::TcpStream;
use std::time::Duration;

use libmir_server::ServerOptions;
use serde_json::json;

use crate::support::{CHAT, Running, chunks, endless, hello, read_head, wait_until};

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
