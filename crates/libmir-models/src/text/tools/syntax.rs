//! How models write their calls of tools. A new way is one more entry in [`SYNTAXES`], from which
//! both the parser and the grammars work.

use serde_json::Value;

use crate::text::syntax::State::{
    Answer, Call, Gap, LateOpening, Opening, Reasoning, Response, Start,
};
use crate::text::syntax::{Pieces, Rule, rule};

/// The way in which a model writes calls of tools.
#[derive(Debug, PartialEq)]
pub struct CallSyntax {
    name: &'static str,
    /// A template that spells all of these is written for it.
    signs: Pieces,
    /// What ends other text. With none, the calls are messages whose header addresses them.
    pub(in crate::text) openers: &'static [Rule],
    /// What stands around all calls, around each, and between two.
    pub(in crate::text) section: [Pieces; 2],
    pub(in crate::text) call: [Pieces; 2],
    pub(in crate::text) separator: Pieces,
    pub(in crate::text) form: Form,
    /// Whether a reply holds one call at most.
    pub(in crate::text) is_single: bool,
}

#[derive(Debug, PartialEq)]
pub(in crate::text) enum Form {
    /// A JSON object with a `name`, and with the arguments under this key.
    Object(&'static str),
    /// The name, perhaps an id behind a marker, and then the arguments.
    Named { id_marker: Option<&'static str>, after_name: Pieces, arguments: Notation },
}

#[derive(Debug, PartialEq)]
pub(in crate::text) enum Notation {
    Json,
    /// JSON with sorted keys that have no quotes, and with unescaped strings between this marker.
    Bare(&'static str),
    Tags(Tags),
}

/// Each argument between tags: a string as it is, and any other value as JSON.
#[derive(Debug, PartialEq)]
pub(in crate::text) struct Tags {
    pub key: [Pieces; 2],
    pub value_end: &'static str,
    /// What stands before a value, behind it, and behind its end.
    pub padding: &'static str,
}

/// A call ends even the reasoning.
const fn opener(marker: &'static str) -> Rule {
    rule(&[Start, Opening, LateOpening, Reasoning, Gap, Answer, Response], marker, Call)
}

const fn named(after_name: Pieces, arguments: Notation) -> Form {
    Form::Named { id_marker: None, after_name, arguments }
}

const USUAL: CallSyntax = CallSyntax {
    name: "",
    signs: &[],
    openers: &[],
    section: [&[], &[]],
    call: [&[], &[]],
    separator: &[],
    form: Form::Object("arguments"),
    is_single: false,
};

const DEEPSEEK: CallSyntax = CallSyntax {
    name: "deepseek-v3.1",
    signs: &["<｜tool▁sep｜>"],
    openers: &[opener("<｜tool▁calls▁begin｜>"), opener("<｜tool▁call▁begin｜>")],
    section: [&["<｜tool▁calls▁begin｜>"], &["<｜tool▁calls▁end｜>"]],
    call: [&["<｜tool▁call▁begin｜>"], &["<｜tool▁call▁end｜>"]],
    form: named(&["<｜tool▁sep｜>"], Notation::Json),
    ..USUAL
};

const SYNTAXES: &[CallSyntax] = &[
    // gpt-oss
    CallSyntax {
        name: "harmony",
        signs: &["<|channel|>", "<|message|>"],
        call: [&["<|channel|>", "commentary to=", "functions."], &[]],
        form: named(&[" ", "<|constrain|>", "json", "<|message|>"], Notation::Json),
        is_single: true,
        ..USUAL
    },
    CallSyntax {
        name: "gemma-4",
        signs: &["<|tool_call>", "<tool_call|>"],
        openers: &[opener("<|tool_call>")],
        call: [&["<|tool_call>", "call:"], &["<tool_call|>"]],
        form: named(&[], Notation::Bare("<|\"|>")),
        ..USUAL
    },
    // Qwen3-Coder, Qwen3.5 and Granite 4.2
    CallSyntax {
        name: "qwen-xml",
        signs: &["<tool_call>", "<function=", "<parameter="],
        openers: &[opener("<tool_call>"), opener("<function=")],
        call: [&["<tool_call>", "\n", "<function="], &["</function>", "\n", "</tool_call>"]],
        separator: &["\n"],
        form: named(
            &[">", "\n"],
            Notation::Tags(Tags {
                key: [&["<parameter="], &[">"]],
                value_end: "</parameter>",
                padding: "\n",
            }),
        ),
        ..USUAL
    },
    CallSyntax {
        name: "glm",
        signs: &["<tool_call>", "<arg_key>"],
        openers: &[opener("<tool_call>")],
        call: [&["<tool_call>"], &["</tool_call>"]],
        form: named(
            &[],
            Notation::Tags(Tags {
                key: [&["<arg_key>"], &["</arg_key>", "<arg_value>"]],
                value_end: "</arg_value>",
                padding: "",
            }),
        ),
        ..USUAL
    },
    // DeepSeek-V3 and R1
    CallSyntax {
        name: "deepseek-v3",
        signs: &["<｜tool▁sep｜>", "```json"],
        call: [
            &["<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"],
            &["\n", "```", "<｜tool▁call▁end｜>"],
        ],
        separator: &["\n"],
        form: named(&["\n", "```json", "\n"], Notation::Json),
        ..DEEPSEEK
    },
    DEEPSEEK,
    CallSyntax {
        name: "mistral",
        signs: &["[TOOL_CALLS]", "[ARGS]"],
        openers: &[opener("[TOOL_CALLS]")],
        call: [&["[TOOL_CALLS]"], &[]],
        form: Form::Named {
            id_marker: Some("[CALL_ID]"),
            after_name: &["[ARGS]"],
            arguments: Notation::Json,
        },
        ..USUAL
    },
    // Mistral 7B and Nemo
    CallSyntax {
        name: "mistral-list",
        signs: &["[TOOL_CALLS]"],
        openers: &[opener("[TOOL_CALLS]")],
        section: [&["[TOOL_CALLS]", "["], &["]"]],
        separator: &[",", " "],
        ..USUAL
    },
    // Qwen2.5, Qwen3, SmolLM3, and Granite 4.0 and 4.1
    CallSyntax {
        name: "qwen-json",
        signs: &["<tool_call>", "</tool_call>", "arguments"],
        openers: &[opener("<tool_call>")],
        call: [&["<tool_call>", "\n"], &["\n", "</tool_call>"]],
        separator: &["\n"],
        ..USUAL
    },
    CallSyntax {
        name: "granite-3",
        signs: &["<|start_of_role|>", "tools"],
        openers: &[opener("<|tool_call|>"), opener("<tool_call>")],
        section: [&["<|tool_call|>", "["], &["]"]],
        separator: &[",", " "],
        ..USUAL
    },
    CallSyntax {
        name: "llama-3",
        signs: &["<|start_header_id|>", "\"parameters\""],
        openers: &[opener("<|python_tag|>"), rule(&[Start, Gap], "{", Call)],
        separator: &[";"],
        form: Form::Object("parameters"),
        is_single: true,
        ..USUAL
    },
];

impl CallSyntax {
    /// All that are known.
    pub fn all() -> &'static [Self] {
        SYNTAXES
    }

    /// The one of this [`name`](Self::name).
    pub fn named(name: &str) -> Option<&'static Self> {
        SYNTAXES.iter().find(|syntax| syntax.name == name)
    }

    /// Its name, such as `qwen-xml`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The first that the template spells.
    pub(in crate::text) fn choose(template: &str) -> Option<&'static Self> {
        SYNTAXES.iter().find(|syntax| syntax.signs.iter().all(|sign| template.contains(sign)))
    }

    /// The pieces that lead to a call.
    pub(in crate::text) fn opening(&self) -> impl Iterator<Item = &'static str> + use<> {
        let openers = self.openers.iter().map(|rule| rule.marker).filter(|&marker| marker != "{");
        visible(self.section[0]).chain(visible(self.call[0])).chain(openers)
    }

    /// The pieces that follow one.
    pub(in crate::text) fn closing(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.call[1], self.separator, self.section[1]].into_iter().flat_map(visible)
    }

    /// The pieces that a tokenizer may have as tokens.
    pub(in crate::text) fn markers(&self) -> Vec<&'static str> {
        let mut all: Vec<_> = self.opening().chain(self.closing()).collect();
        if let Form::Named { id_marker, after_name, arguments } = &self.form {
            all.extend(id_marker.iter().chain(*after_name));
            match arguments {
                Notation::Json => {}
                Notation::Bare(quote) => all.push(quote),
                Notation::Tags(tags) => {
                    all.extend(tags.key.concat().into_iter().chain([tags.value_end]))
                }
            }
        }
        all.retain(|piece| piece.starts_with(['<', '[']) && piece.ends_with(['>', ']']));
        all
    }

    /// Some calls, each a name and its arguments, as the model would write them.
    pub(in crate::text) fn write<'a>(
        &self,
        calls: impl Iterator<Item = (&'a str, &'a Value)>,
    ) -> String {
        let write = |(name, values): (&str, &Value)| {
            let body = match &self.form {
                Form::Object(key) => {
                    format!(r#"{{"name": {}, "{key}": {values}}}"#, Value::from(name))
                }
                Form::Named { after_name, arguments, .. } => {
                    [name, &after_name.concat(), &arguments.write(values)].concat()
                }
            };
            self.call[0].concat() + &body + &self.call[1].concat()
        };
        let calls = Vec::from_iter(calls.map(write)).join(&self.separator.concat());
        self.section[0].concat() + &calls + &self.section[1].concat()
    }
}

impl Notation {
    fn write(&self, arguments: &Value) -> String {
        let Self::Tags(Tags { key, value_end, padding }) = self else {
            return arguments.to_string();
        };
        let ([before, after], members) =
            (key.map(<[_]>::concat), arguments.as_object().into_iter());
        let write = |(key, value): (&String, &Value)| {
            let value = value.as_str().map_or_else(|| value.to_string(), String::from);
            format!("{before}{key}{after}{padding}{value}{padding}{value_end}{padding}")
        };
        members.flatten().map(write).collect()
    }
}

fn visible(pieces: Pieces) -> impl Iterator<Item = &'static str> {
    pieces.iter().copied().filter(|piece| !piece.trim().is_empty())
}
