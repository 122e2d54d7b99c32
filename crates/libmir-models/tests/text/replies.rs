//! Models with each syntax of calls, and what their decoders make of a text.

use libmir_models::text::{CallSyntax, Chat, RequestOverrides, TextModel};
use libmir_runtime::{Delta, RequestOptions, ToolCall};
use serde_json::{Value, json};

use crate::support::{Folder, fixture, user};

const MARKERS: [&str; 28] = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|constrain|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];

/// Those that a model has as tokens, although its template does not spell them.
const UNSPELLED: [(&str, &str); 6] = [
    ("qwen-json", "<think>"),
    ("qwen-xml", "<think>"),
    ("glm", "<think>"),
    ("granite-3", "<|tool_call|>"),
    ("llama-3", "<|python_tag|>"),
    ("mistral", "[CALL_ID]"),
];

pub fn syntaxes() -> impl Iterator<Item = &'static str> {
    CallSyntax::all().iter().map(CallSyntax::name)
}

/// The fixture's own tokens get spellings that are no markers.
fn folder(syntax: &str) -> Folder {
    let template = std::fs::read_to_string(fixture(&format!("calls/{syntax}.jinja"))).unwrap();
    let rename = |folder: Folder, file| {
        let text = folder.read(file).replace("think>", "t>").replace("<|start|>", "<|s|>");
        folder.with(file, text.replace("<|end|>", "<|e|>"))
    };
    let folder = Folder::new("byte-level").with("chat_template.jinja", template);
    ["tokenizer.json", "tokenizer_config.json"].into_iter().fold(folder, rename)
}

/// One whose markers are text, and one that has them as control tokens.
pub fn models(syntax: &str) -> [TextModel; 2] {
    let template = folder(syntax).read("chat_template.jinja");
    let is_own = |marker: &&str| template.contains(marker) || UNSPELLED.contains(&(syntax, marker));
    let markers = Vec::from_iter(MARKERS.into_iter().filter(is_own));
    [folder(syntax).open(), folder(syntax).with_tokens(&markers, true).open()]
}

/// A chat with the tool `f` of these properties, and with `g`, which takes nothing.
pub fn chat(properties: Value) -> Chat {
    let mut chat = user("Go");
    let definitions = json!({"Name": {"type": "string"}});
    chat.add_tool(
        "f",
        "",
        json!({"type": "object", "properties": properties, "$defs": definitions}),
        false,
    );
    chat.add_tool("g", "", Value::Null, false);
    chat
}

pub fn request(model: &TextModel, chat: &Chat, overrides: RequestOverrides) -> RequestOptions {
    model.request(&model.encode_chat(chat).unwrap(), &overrides.for_chat(chat).unwrap()).unwrap()
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
}

impl Reply {
    pub fn of(options: RequestOptions, tokens: &[u32]) -> Self {
        let mut decoder = options.decoder.unwrap();
        let mut deltas: Vec<_> =
            tokens.iter().flat_map(|&token| decoder.push_deltas(token).unwrap()).collect();
        deltas.extend(decoder.finish_deltas().unwrap());
        let mut calls = Vec::new();
        ToolCall::gather(&mut calls, &deltas);
        Self { text: Delta::answer_in(&deltas), reasoning: Delta::reasoning_in(&deltas), calls }
    }

    /// Each as its name and its arguments, which must be whole.
    #[track_caller]
    pub fn whole_calls(&self) -> Value {
        assert!(self.calls.iter().all(|call| call.is_complete), "{self:?}");
        let parse = |call: &ToolCall| {
            json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()])
        };
        self.calls.iter().map(parse).collect()
    }
}

/// Reads `text` byte by byte, whole, in pieces of several lengths, and with its markers as tokens. All
/// must give the same.
#[track_caller]
pub fn read(syntax: &str, chat: &Chat, text: &str) -> Reply {
    let decode = |model: &TextModel, tokens: &[u32]| {
        Reply::of(request(model, chat, RequestOverrides::new()), tokens)
    };
    let [plain, marked] = models(syntax);
    let size = plain.tokenizer().vocabulary() as u32;
    let bytes =
        Vec::from_iter((0..size).map(|token| plain.tokenizer().token_bytes(token).unwrap()));
    let token = |byte| bytes.iter().position(|bytes| *bytes == [byte]).unwrap() as u32;
    let expected = decode(&plain, &Vec::from_iter(text.bytes().map(token)));

    let tokens = marked.tokenizer().encode_without_added_tokens(text).unwrap();
    assert_eq!(decode(&marked, &tokens), expected, "{syntax} with tokens: {text}");
    for length in [3, 7, text.len()] {
        let pieces =
            Vec::from_iter(Vec::from_iter(text.chars()).chunks(length).map(String::from_iter));
        let mut added = Vec::from_iter(pieces.iter().map(String::as_str));
        added.retain(|piece| {
            plain.tokenizer().token_id(piece).is_none() && !MARKERS.contains(piece)
        });
        added.sort_unstable();
        added.dedup();
        let model = folder(syntax).with_tokens(&added, false).open();
        let tokens = pieces
            .iter()
            .flat_map(|piece| model.tokenizer().encode_without_added_tokens(piece).unwrap());
        assert_eq!(
            decode(&model, &Vec::from_iter(tokens)),
            expected,
            "{syntax} in pieces of {length}: {text}"
        );
    }
    expected
}
