//! How a byte-level tokenizer cuts a text into words. A file only names its way.

use crate::{Result, config::Config};

const KEY: &str = "tokenizer.ggml.pre";

pub(super) struct Splitting {
    names: &'static [&'static str],
    /// Each cuts the pieces of the one before. It is a list of alternatives.
    patterns: &'static [&'static [&'static str]],
    /// Whether the text is brought to Unicode's NFC first.
    pub(super) composes: bool,
    /// Whether a word that is a token is taken whole, and texts start with BOS unless the file says no.
    pub(super) is_like_llama3: bool,
}

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WORD: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}{1,3}";
const MARKS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const MARKS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &[&str] =
    &["'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"];
const GPT4: &[&str] = &[CONTRACTION, WORD, DIGITS, MARKS, SPACES];

/// A word that ends where a capital follows a small letter, and then what may come behind it.
macro_rules! cased_word {
    ($end:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $end,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $end,
        )
    };
}

static SPLITTINGS: &[Splitting] = &[
    by(&["gpt-2", "olmo"], &[GPT2]),
    by(&["smollm", "refact", "starcoder"], &[&[DIGIT], GPT2]),
    by(&["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], &[GPT4]),
    by(&["llama-bpe", "llama3", "llama-v3"], &[GPT4]).like_llama3(),
    by(&["qwen2", "deepseek-r1-qwen"], &[&[CONTRACTION, WORD, DIGIT, MARKS, SPACES]]).composing(),
    by(
        &["qwen35"],
        &[&[
            CONTRACTION,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
            DIGIT,
            r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
            SPACES,
        ]],
    )
    .composing(),
    by(&["tekken"], &[&[cased_word!(""), DIGIT, MARKS_AND_SLASHES, SPACES]]).like_llama3(),
    by(
        &["gpt-4o", "minimax-m2"],
        &[&[cased_word!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?"), DIGITS, MARKS_AND_SLASHES, SPACES]],
    ),
    by(
        &["deepseek-v3"],
        &[
            &[DIGITS],
            &["[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+"],
            &[
                "[[:punct:]][A-Za-z]+",
                r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                r" ?[\p{P}\p{S}]+[\r\n]*",
                SPACES,
            ],
        ],
    ),
];

const fn by(
    names: &'static [&'static str],
    patterns: &'static [&'static [&'static str]],
) -> Splitting {
    Splitting { names, patterns, composes: false, is_like_llama3: false }
}

impl Splitting {
    /// The one that a file's keys name.
    pub(super) fn of(keys: &Config) -> Result<&'static Self> {
        let name = keys.text(KEY)?.unwrap_or_default();
        SPLITTINGS.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
            let names = Vec::from_iter(SPLITTINGS.iter().flat_map(|known| known.names).copied());
            keys.unsupported(KEY, format!("pre-tokenizers: {}", names.join(", ")))
        })
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().map(|alternatives| alternatives.join("|"))
    }

    const fn composing(self) -> Self {
        Self { composes: true, ..self }
    }

    const fn like_llama3(self) -> Self {
        Self { is_like_llama3: true, ..self }
    }
}
