//! What an operator or a program adds to a server.

use std::io::Read;

use libmir_models::text::TextModel;
use libmir_runtime::{Engine, EngineOptions};
use libmir_server::axum::Router;
use libmir_server::axum::routing::get;
use libmir_server::{Server, ServerOptions};

use crate::script::Script;
use crate::support::{CHAT, MODEL, Running};

#[test]
fn a_programs_routes_are_behind_the_key_and_reach_the_engine() {
    let engine = Engine::new(Script::new(vec![5]), EngineOptions::new()).unwrap();
    let server = Server::new(
        "tiny",
        TextModel::open(MODEL).unwrap(),
        engine,
        ServerOptions::new().with_api_key("k"),
    );
    let server = Running::serve(server.with_routes(|engine| {
        Router::new().route("/batch", get(async move || engine.limits().max_sequences.to_string()))
    }));
    assert_eq!(server.get("/batch").0, 401);
    assert_eq!(server.send("GET", "/batch", Some("Bearer k"), b""), (200, "2".into()));
    server.finish().unwrap();
}

#[test]
fn only_an_allowed_origin_gets_leave_from_a_preflight() {
    let is_allowed = |options: ServerOptions, origin: &str| {
        let (server, mut response) = (Running::reference(options.with_api_key("k")), String::new());
        let asks =
            "access-control-request-method: POST\r\naccess-control-request-headers: authorization";
        let request = format!("OPTIONS {CHAT} HTTP/1.0\r\norigin: {origin}\r\n{asks}\r\n\r\n");
        server.connect(&request).read_to_string(&mut response).unwrap();
        response.contains("access-control-allow-origin")
            && response.contains("allow-headers: authorization")
    };
    let allowing = |origin| ServerOptions::new().with_allowed_origin(origin);
    assert!(is_allowed(allowing("http://Chat.example/"), "http://chat.example"));
    assert!(is_allowed(allowing("*"), "http://chat.example"));
    assert!(!is_allowed(allowing("http://chat.example"), "http://other.example"));
    assert!(!is_allowed(ServerOptions::new(), "http://chat.example"));
    assert!(
        Running::reference(allowing("chat.example"))
            .finish()
            .unwrap_err()
            .to_string()
            .contains("is no origin")
    );
}
