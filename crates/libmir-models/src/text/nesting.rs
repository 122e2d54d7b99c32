//! Bounds the depth of a template's syntax tree.
//!
//! minijinja limits brackets and blocks, but recurses without a limit on chains such as `a + b + c`
//! or `elif`. A long one would overflow the stack, which aborts the process.

use std::sync::LazyLock;

use fancy_regex::Regex;

const MAX_CHAIN: usize = 256;

/// A string, a word or one other character.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[A-Za-z0-9_]+|[^ ]"#)
        .expect("it is valid")
});

pub(super) fn check_nesting(mut source: &str) -> Result<(), String> {
    let mut branches = 0;
    while let Some((_, rest)) = source.split_once('{') {
        source = match rest.split_at_checked(1) {
            Some(("#", comment)) => comment.split_once("#}").map_or("", |(_, after)| after),
            Some(("{" | "%", tag)) => check_tag(tag, &mut branches)?,
            _ => rest,
        };
    }
    if branches > MAX_CHAIN {
        return Err(format!("it is over the limit of {MAX_CHAIN} `elif` branches"));
    }
    Ok(())
}

/// Takes the source after a tag's opening, and returns the source after its end.
fn check_tag<'a>(source: &'a str, branches: &mut usize) -> Result<&'a str, String> {
    let (mut operators, mut open_braces) = (0, 0);
    for token in TOKEN.find_iter(source).flatten() {
        match token.as_str() {
            "}" if open_braces == 0 => return Ok(&source[token.end()..]),
            "}" => open_braces -= 1,
            "{" => open_braces += 1,
            "elif" => *branches += 1,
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
