//! How models mark the parts of a reply. A new way is one more entry in [`SYNTAXES`].

use State::{Answer, Body, Gap, Header, LateOpening, Opening, Reasoning, Response, Start};

/// Texts that follow each other, of which any may be a token. A grammar has exactly these. The reader of
/// calls takes any blank text between them.
pub(super) type Pieces = &'static [&'static str];

/// Where in a reply its next text falls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// Before any text. Unless a marker comes first, this is the answer.
    Start,
    /// Before the reasoning's first text.
    Opening,
    /// Behind a marker in the answer, which goes on unless the reasoning is named.
    LateOpening,
    Reasoning,
    /// In the blank lines before the answer.
    Gap,
    Answer,
    /// In an answer that has markers of its own around it.
    Response,
    /// In hidden text, which says whom the body is for.
    Header,
    /// At the end of a header.
    Body,
    /// In calls of tools, which a reader of their own follows.
    Call,
}

/// In any of the states `from`, `marker` leads to the state `to`. Elsewhere it means nothing.
#[derive(Debug, PartialEq)]
pub(super) struct Rule {
    pub(super) from: &'static [State],
    pub(super) marker: &'static str,
    pub(super) to: State,
}

/// The way in which a model marks the parts of its replies.
#[derive(Debug, PartialEq)]
pub struct Syntax {
    name: &'static str,
    /// A template that spells all of these is written for it.
    signs: &'static [&'static str],
    /// Of two markers at one place, the first counts.
    rules: &'static [&'static [Rule]],
    /// A header with any of these words starts text that is not for the user.
    pub(super) aside_words: &'static [&'static str],
    /// What a grammar puts around the reasoning, and before the answer.
    pub(super) thought: [Pieces; 2],
    pub(super) before_answer: Pieces,
}

pub(super) const fn rule(from: &'static [State], marker: &'static str, to: State) -> Rule {
    Rule { from, marker, to }
}

/// Reasoning between two markers, at the start of a reply. A prompt may have opened it.
const fn block(open: &'static str, close: &'static str) -> [Rule; 2] {
    [rule(&[Start, Opening], open, Opening), rule(&[Start, Opening, Reasoning, Gap], close, Gap)]
}

const ANYWHERE: &[State] = &[Start, Header, Reasoning, Gap, Answer];

const SYNTAXES: &[Syntax] = &[
    // gpt-oss
    Syntax {
        name: "harmony",
        signs: &["<|channel|>", "<|message|>"],
        rules: &[&[
            rule(ANYWHERE, "<|start|>", Header),
            rule(ANYWHERE, "<|channel|>", Header),
            rule(ANYWHERE, "<|end|>", Header),
            rule(&[Start], "to=", Header),
            rule(&[Header], "<|constrain|>", Header),
            rule(&[Start, Header], "<|message|>", Body),
        ]],
        aside_words: &["analysis", "to="],
        thought: [
            &["<|channel|>", "analysis", "<|message|>"],
            &["<|end|>", "<|start|>", "assistant"],
        ],
        before_answer: &["<|channel|>", "final", "<|message|>"],
    },
    // Gemma 4
    Syntax {
        name: "thought-channel",
        signs: &["<channel|>"],
        rules: &[
            &block("<|channel>", "<channel|>"),
            &[
                rule(&[Gap, Answer], "<|channel>", LateOpening),
                rule(&[Opening, LateOpening], "thought\n", Reasoning),
                rule(&[Opening], "thought", Reasoning),
            ],
        ],
        thought: [&["<|channel>"], &["<channel|>"]],
        ..Syntax::PLAIN
    },
    // Granite 3.3
    Syntax {
        name: "think-response",
        signs: &["</think>", "</response>"],
        rules: &[
            &block("<think>", "</think>"),
            &[rule(&[Start, Gap], "<response>", Response), rule(&[Response], "</response>", Gap)],
        ],
        thought: [&["<think>"], &["</think>"]],
        ..Syntax::PLAIN
    },
    // Qwen3, DeepSeek, GLM and many others
    Syntax {
        name: "think",
        signs: &["</think>"],
        rules: &[&block("<think>", "</think>")],
        thought: [&["<think>"], &["</think>"]],
        ..Syntax::PLAIN
    },
    Syntax {
        name: "mistral",
        signs: &["[/THINK]"],
        rules: &[&block("[THINK]", "[/THINK]")],
        thought: [&["[THINK]"], &["[/THINK]"]],
        ..Syntax::PLAIN
    },
    Syntax {
        name: "seed",
        signs: &["</seed:think>"],
        rules: &[&block("<seed:think>", "</seed:think>")],
        thought: [&["<seed:think>"], &["</seed:think>"]],
        ..Syntax::PLAIN
    },
    Syntax::PLAIN,
];

/// With these tokens a model hands over to a tool or ends its turn, whether or not a file says so:
/// two of gpt-oss, and those of Llama 3, GLM, Gemma 4 and Qwen.
pub(super) const HANDOVERS: [&str; 6] =
    ["<|call|>", "<|return|>", "<|eom_id|>", "<|observation|>", "<|tool_response>", "<|im_end|>"];

impl Syntax {
    /// It has no markers: all text is the answer.
    pub const PLAIN: Self = Self {
        name: "plain",
        signs: &[],
        rules: &[],
        aside_words: &[],
        thought: [&[], &[]],
        before_answer: &[],
    };

    /// All that are known.
    pub fn all() -> &'static [Self] {
        SYNTAXES
    }

    /// The one of this [`name`](Self::name).
    pub fn named(name: &str) -> Option<&'static Self> {
        SYNTAXES.iter().find(|syntax| syntax.name == name)
    }

    /// Its name, such as `think` or `harmony`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The first that the template spells. Some templates leave reasoning to the model, and then
    /// the tokenizer's markers decide.
    pub(super) fn choose(template: &str, is_token: impl Fn(&str) -> bool) -> &'static Self {
        let shown_by = |has: &dyn Fn(&str) -> bool| {
            let mut marked = SYNTAXES.iter().filter(|syntax| !syntax.signs.is_empty());
            marked.find(|syntax| syntax.signs.iter().all(|sign| has(sign)))
        };
        // A template may only ever write the marker that opens.
        let is_spelled =
            |sign: &str| template.contains(sign) || template.contains(&sign.replace('/', ""));
        shown_by(&is_spelled).or_else(|| shown_by(&is_token)).unwrap_or(&Self::PLAIN)
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &'static Rule> + Clone + use<> {
        self.rules.iter().copied().flatten()
    }
}
