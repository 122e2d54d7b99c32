//! Rewrites a template where minijinja would read it otherwise than Jinja, and bounds its depth.
//!
//! minijinja limits brackets and blocks, but recurses without a limit on chains such as `a + b + c`
//! or `elif`. A long one would overflow the stack, which aborts the process.

use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};

const MAX_CHAIN: usize = 256;

/// A string, a word or one other character.
static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[A-Za-z0-9_]+|."#));
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?s)\\(?:U[0-9a-fA-F]{8}|.)"));
/// What follows the `{` of a comment or a raw block, to its end.
static VERBATIM: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"(?s)\A(?:#.*?(?:#\}|\z)|%[-+]?\s*raw\s*[-+]?%\}.*?(?:\{%[-+]?\s*endraw|\z))")
});

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

#[derive(Default)]
struct Rewriter {
    text: String,
    branches: usize,
}

pub(super) fn prepare(stored: &str) -> Result<String, String> {
    // Jinja reads every kind of line break as "\n", also inside string literals.
    let source = stored.replace("\r\n", "\n").replace('\r', "\n");
    let (mut rewriter, mut rest) = (Rewriter::default(), source.as_str());
    while let Some(brace) = rest.find('{') {
        rest = rewriter.copy(rest, brace + 1);
        if let Ok(Some(verbatim)) = VERBATIM.find(rest) {
            rest = rewriter.copy(rest, verbatim.end());
        } else if rest.starts_with(['{', '%']) {
            let is_statement = rest.starts_with('%');
            rest = rewriter.copy(rest, 1);
            rest = rewriter.copy_tag(rest, is_statement)?;
        }
    }
    if rewriter.branches > MAX_CHAIN {
        return Err(format!("it is over the limit of {MAX_CHAIN} `elif` branches"));
    }
    Ok(rewriter.text + rest)
}

impl Rewriter {
    fn copy<'a>(&mut self, source: &'a str, length: usize) -> &'a str {
        self.text.push_str(&source[..length]);
        &source[length..]
    }

    /// Takes the source after a tag's opening, and returns the source after its end.
    fn copy_tag<'a>(&mut self, source: &'a str, is_statement: bool) -> Result<&'a str, String> {
        let (mut operators, mut open_braces, mut awaits_name) = (0, 0, is_statement);
        for token in TOKEN.find_iter(source).flatten() {
            let word = token.as_str();
            match word {
                // Such a block only marks the model's turns for training: it is a plain scope.
                "generation" if awaits_name => self.text.push_str("with"),
                "endgeneration" if awaits_name => self.text.push_str("endwith"),
                _ if word.starts_with(['"', '\'']) => {
                    self.text += &ESCAPE.replace_all(word, escape)
                }
                _ => self.text.push_str(word),
            }
            awaits_name &= !word.starts_with(char::is_alphanumeric);
            match word {
                "}" if open_braces == 0 => return Ok(&source[token.end()..]),
                "}" => open_braces -= 1,
                "{" => open_braces += 1,
                "elif" => self.branches += 1,
                "+" | "-" | "*" | "/" | "%" | "~" | "|" | "." | "(" | "[" => operators += 1,
                "and" | "or" | "not" | "if" | "is" => operators += 1,
                _ => {}
            }
            if operators > MAX_CHAIN {
                return Err(format!("a tag is over the limit of {MAX_CHAIN} operators"));
            }
        }
        Ok("")
    }
}

/// One of Python's escapes, as minijinja spells it.
fn escape(found: &Captures) -> String {
    let wide = found[0].strip_prefix("\\U").and_then(|hex| u32::from_str_radix(hex, 16).ok());
    if let Some(character) = wide.and_then(char::from_u32) {
        let mut units = [0; 2];
        let units = character.encode_utf16(&mut units).iter();
        return units.map(|unit| format!("\\u{unit:04x}")).collect();
    }
    let rewritten = match &found[0] {
        "\\\n" => "",
        "\\a" => "\\x07",
        "\\v" => "\\x0b",
        "\\/" => "\\\\/",
        same => same,
    };
    rewritten.into()
}
