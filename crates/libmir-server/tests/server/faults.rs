//! An executor that fails.

use std::io::read_to_string;

use libmir_server::ServerOptions;
use serde_json::json;

use crate::support::{CHAT, Running, chunks, endless, hello, read_head, wait_until};

#[test]
fn a_failing_executor_fails_health_until_it_works_again() {
    let (server, control) = Running::scripted("a", ServerOptions::new());
    let (mut streamed, mut whole) = (server.open(&endless(true)), server.open(&endless(false)));
    server.wait_for("mir_running", 2);
    assert_eq!(server.get("/health").0, 200);

    control.lock().unwrap().fails = true;
    assert_eq!([read_head(&mut streamed), read_head(&mut whole)], [200, 500]);
    let last = chunks(&read_to_string(streamed).unwrap()).pop().unwrap();
    assert_eq!(last["error"]["type"], "server_error");
    for (status, text) in [server.get("/health"), server.post(CHAT, &endless(true))] {
        assert!(status == 503 && text.contains("it is poisoned"), "{text}");
    }
    server.wait_for_free_pages();

    control.lock().unwrap().fails = false;
    wait_until(|| server.get("/health").0 == 200);
    server.answer(CHAT, &hello(CHAT, json!({})));
}

#[test]
fn a_panic_of_the_executor_hangs_no_client() {
    let (server, control) = Running::scripted("a", ServerOptions::new());
    let mut whole = server.open(&endless(false));
    server.wait_for("mir_running", 1);
    control.lock().unwrap().panics = true;
    assert_eq!([read_head(&mut whole), server.get("/health").0], [503; 2]);
    assert_eq!(server.finish().unwrap_err().to_string(), "the engine's thread panicked");
}
