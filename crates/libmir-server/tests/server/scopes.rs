//! Who shares cached pages with whom.

use std::io::read_to_string;

use libmir_server::{CacheSharing, ServerOptions};
use serde_json::{Value, json};

use crate::support::{CHAT, Running, TEXT, hello, read_head, request_text};

/// Whether a client with these headers and fields finds the start of its prompt cached.
fn hits(server: &Running, header: &str, fields: Value) -> bool {
    let mut body = hello(CHAT, fields);
    (body["max_tokens"], body["n"]) = (1.into(), 2.into());
    let header = if header.is_empty() { String::new() } else { format!("{header}\r\n") };
    let mut connection = server.connect(&request_text("1.0", &header, &body));
    assert_eq!(read_head(&mut connection), 200);
    let answer: Value = serde_json::from_str(&read_to_string(connection).unwrap()).unwrap();
    answer["usage"]["prompt_tokens_details"]["cached_tokens"] != 0
}

#[test]
fn clients_that_differ_in_any_way_share_nothing_even_with_no_key_set() {
    let server = Running::reference(ServerOptions::new());
    for (header, fields) in [
        ("", json!({})),
        ("authorization: Bearer a", json!({})),
        ("authorization: Bearer b", json!({})),
        ("authorization: Bearer ab", json!({})),
        ("authorization: a", json!({})),
        ("authorization: Basic YTpi", json!({})),
        ("authorization: Bearer a\r\nauthorization: Bearer b", json!({})),
        ("x-api-key: a", json!({})),
        ("api-key: b", json!({})),
        ("authorization: Bearer a", json!({"user": "b"})),
        ("", json!({"user": ""})),
        ("", json!({"user": "a"})),
        ("", json!({"user": "ab"})),
        ("", json!({"user": "null"})),
        ("", json!({"user": 7})),
        ("", json!({"safety_identifier": "b"})),
        ("", json!({"user": "a", "safety_identifier": "b"})),
        ("", json!({"user": "a", "safety_identifier": "c"})),
        ("", json!({"user": "c", "safety_identifier": "b"})),
        ("", json!({"cache_salt": "a"})),
        ("", json!({"user": "a", "cache_salt": "b"})),
        ("", json!({"user": "a", "cache_salt": "\0b"})),
        ("", json!({"user": "a\0", "cache_salt": "b"})),
    ] {
        let twice = [(); 2].map(|()| hits(&server, header, fields.clone()));
        assert_eq!(twice, [false, true], "{header} {fields}");
    }
}

#[test]
fn a_client_is_the_same_however_it_spells_itself() {
    let server = Running::reference(ServerOptions::new());
    assert!(!hits(&server, "authorization: Bearer a", json!({"user": "me"})));
    for fields in [
        json!({"safety_identifier": "me", "cache_salt": null}),
        json!({"user": "me", "safety_identifier": "me", "prompt_cache_key": "other"}),
    ] {
        assert!(hits(&server, "Authorization: bearer a", fields));
    }
}

#[test]
fn completions_are_scoped_too() {
    let server = Running::reference(ServerOptions::new());
    let cached = ["a", "b", "a"].map(|user| {
        let body = hello(TEXT, json!({"prompt": vec![40; 20], "user": user}));
        server.answer(TEXT, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    });
    assert_eq!(cached, [0, 0, 16]);
}

#[test]
fn sharing_can_be_widened_but_never_across_salts() {
    for (sharing, across_users, across_keys) in [
        (CacheSharing::User, false, false),
        (CacheSharing::Key, true, false),
        (CacheSharing::All, true, true),
    ] {
        let options = ServerOptions::new().with_api_key("a").with_api_key("b");
        let server = Running::reference(options.with_cache_sharing(sharing));
        let hits = |key, fields| hits(&server, &format!("authorization: Bearer {key}"), fields);
        assert!(!hits("a", json!({"user": "me"})));
        assert_eq!(hits("a", json!({"user": "you"})), across_users);
        assert_eq!(hits("b", json!({"user": "me"})), across_keys);
        assert!(!hits("a", json!({"user": "me", "cache_salt": "mine"})));
    }
}
