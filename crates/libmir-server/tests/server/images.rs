//! Chats with images.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use libmir_models::Checkpoint;
use libmir_models::images::ImageProcessor;
use libmir_models::text::TextModel;
use libmir_runtime::backend::Executor;
use libmir_runtime::{Engine, EngineOptions};
use libmir_server::{Server, ServerOptions};
use serde_json::{Value, json};

use crate::script::Script;
use crate::support::{CHAT, Running, error, read_head, session, wait_until};

const MODEL: &str = "../../fixtures/vision";

fn checkpoint() -> Checkpoint {
    Checkpoint::open(MODEL).unwrap().with_vision().unwrap()
}

fn start() -> Running {
    serve(session(&checkpoint(), MODEL), ServerOptions::new())
}

fn serve(executor: impl Executor + Send + 'static, options: ServerOptions) -> Running {
    let engine = Engine::new(executor, EngineOptions::new()).unwrap();
    let server = Server::new("tiny", TextModel::open(MODEL).unwrap(), engine, options);
    Running::serve(server.with_images(ImageProcessor::new(&checkpoint()).unwrap()))
}

fn data_url(file: &str) -> String {
    let bytes = fs::read(format!("{MODEL}/{file}")).unwrap();
    format!("data:image/png;base64,{}", STANDARD.encode(bytes))
}

fn chat(urls: &[String], text: &str) -> Value {
    let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    let parts = Value::from_iter(images.chain([json!({"type": "text", "text": text})]));
    json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 2, "logprobs": true})
}

#[test]
fn an_answer_depends_on_its_image_and_only_the_same_one_is_cached() {
    let (server, text) = (start(), "a ".repeat(20));
    let [wide, tall, again] = ["wide.png", "tall.webp", "wide.png"]
        .map(|file| server.answer(CHAT, &chat(&[data_url(file)], &text)));
    assert_ne!(wide["choices"], tall["choices"]);
    assert_eq!(wide["choices"], again["choices"]);
    let cached =
        |answer: &Value| answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    assert!(cached(&tall) == Some(0) && cached(&again) > Some(60), "{tall} {again}");

    let mut body = chat(&[data_url("wide.png"), data_url("tall.webp")], "a");
    body["n"] = 4.into();
    assert_eq!(server.answer(CHAT, &body)["usage"]["prompt_tokens"], 128);
    server.answer(CHAT, &chat(&[], "a<|image|>"));

    let lines = data_url("wide.png").replace("AAAA", "AA\r\nAA");
    assert_eq!(server.answer(CHAT, &chat(&[lines], &text))["choices"], wide["choices"]);
}

#[test]
fn pixels_get_their_memory_before_any_is_decoded() {
    // An image of 60 tokens takes 25,920 bytes, and only decoding shows that this one is cut off.
    let options = ServerOptions::new().with_prompt_memory(110_000);
    let (server, wide) = (serve(session(&checkpoint(), MODEL), options), data_url("wide.png"));
    let cut = wide[..402].to_owned();
    error(server.post(CHAT, &chat(&vec![cut.clone(); 2], "a")), 400, "corrupt");
    error(server.post(CHAT, &chat(&vec![cut.clone(); 3], "a")), 400, "limit of 55000 bytes");
    error(server.post(CHAT, &chat(&vec![cut; 5], "a")), 400, "5 images take 300 tokens");
    for _ in 0..3 {
        server.answer(CHAT, &chat(&vec![wide.clone(); 2], "a"));
    }
}

#[test]
fn a_crowd_of_tiny_images_is_turned_away_and_leaves_room_for_text() {
    const PIXEL: &str = "data:;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1P\
                         eAAAADElEQVR4nGNgZGIGAAAOAAfXb+R4AAAAAElFTkSuQmCC";
    let script = Script::new(vec![7]);
    let control = script.control.clone();
    control.lock().unwrap().stalls = true;
    // The 32 images of a chat take 885 kB.
    let server = serve(script, ServerOptions::new().with_prompt_memory(4 << 20));
    let body = chat(&vec![PIXEL.into(); 32], "a");
    let admitted = [1, 2, 3].map(|count| {
        let connection = server.open(&body);
        wait_until(|| server.metric("mir_running") + server.metric("mir_waiting") == count);
        connection
    });
    for _ in 3..100 {
        error(server.post(CHAT, &body), 429, "the memory for prompts and images is full");
    }
    let text = server.open(&chat(&[], "a"));
    server.wait_for("mir_waiting", 3);
    control.lock().unwrap().stalls = false;
    for mut connection in admitted.into_iter().chain([text]) {
        assert_eq!(read_head(&mut connection), 200);
    }
    server.answer(CHAT, &body);
}

#[test]
fn an_image_that_cannot_be_used_is_named_and_none_is_fetched() {
    let (server, wide) = (start(), data_url("wide.png"));
    let bystander = TcpListener::bind("127.0.0.1:0").unwrap();
    let link = format!("http://{}/wide.png", bystander.local_addr().unwrap());
    for (urls, cause) in [
        (vec![link], "`messages[0].content[0].image_url.url`: must be a data URL"),
        (vec![wide.clone(), "data:;base64,?".into()], "content[1].image_url.url`: is not base64"),
        (vec![data_url("config.json")], "not a PNG"),
        (vec![wide[..102].into()], "corrupt"),
        (vec![wide.clone(); 5], "over the context of"),
        (vec![wide; 33], "may have 32 images"),
    ] {
        let (status, text) = server.post(CHAT, &chat(&urls, "a"));
        assert!(status == 400 && text.contains(cause), "{text}");
    }
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
