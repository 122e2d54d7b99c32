//! How models mark their reasoning. A new way is one more entry in [`FORMATS`].

use super::Tokenizer;

/// What a marker token does to the text behind it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Marker {
    Reasoning,
    /// Reasoning, whose first line is only its name.
    NamedReasoning,
    Answer,
    /// Hidden text, which may name a channel.
    Header,
    /// The text of the channel that the header named.
    Body,
}

struct Format {
    markers: &'static [(&'static str, Marker)],
    /// The names of the channels that are not the answer.
    reasoning_names: &'static [&'static str],
}

/// A model uses the first format whose markers are all in its vocabulary.
const FORMATS: [Format; 3] = [
    // gpt-oss
    Format {
        markers: &[
            ("<|start|>", Marker::Header),
            ("<|channel|>", Marker::Header),
            ("<|message|>", Marker::Body),
            ("<|end|>", Marker::Header),
        ],
        reasoning_names: &["analysis", "commentary"],
    },
    // Gemma 4
    Format {
        markers: &[("<|channel>", Marker::NamedReasoning), ("<channel|>", Marker::Answer)],
        reasoning_names: &["thought"],
    },
    // Qwen3 and many others
    Format {
        markers: &[("<think>", Marker::Reasoning), ("</think>", Marker::Answer)],
        reasoning_names: &[],
    },
];

/// A format in the ids of one tokenizer. The default has no markers.
#[derive(Clone, Debug, Default)]
pub(super) struct Markers {
    tokens: Vec<(u32, Marker)>,
    reasoning_names: &'static [&'static str],
}

impl Markers {
    pub(super) fn of(tokenizer: &Tokenizer) -> Self {
        let resolve = |format: &Format| {
            let token = |&(spelling, marker)| Some((tokenizer.token_id(spelling)?, marker));
            let tokens = format.markers.iter().map(token).collect::<Option<_>>()?;
            Some(Self { tokens, reasoning_names: format.reasoning_names })
        };
        FORMATS.iter().find_map(resolve).unwrap_or_default()
    }

    pub(super) fn get(&self, token: u32) -> Option<Marker> {
        self.tokens.iter().find(|&&(id, _)| id == token).map(|&(_, marker)| marker)
    }

    pub(super) fn names_reasoning(&self, header: &str) -> bool {
        self.reasoning_names.iter().any(|name| header.trim_start().starts_with(name))
    }
}
