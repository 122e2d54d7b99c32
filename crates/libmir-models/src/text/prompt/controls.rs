use std::collections::{BTreeMap, BTreeSet};

use crate::text::{CallSyntax, Tokenizer};

/// A model writes its calls between these, and clients send them back as text.
const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// The tokens that give a prompt its structure, and that a user's text must not become.
///
/// Those are the special ones, and the added ones that look like a tag and that the template or the
/// model's replies use. Other added tokens, such as a run of spaces, are text.
#[derive(Clone, Debug, Default)]
pub(in crate::text) struct Controls {
    by_id: BTreeMap<u32, String>,
    /// Sorted.
    spellings: Vec<String>,
    /// The first characters of the spellings.
    pub(super) initials: BTreeSet<char>,
    /// Those that a reply's text can hold, and that stay tokens in the model's own turns.
    pub(super) of_replies: BTreeSet<String>,
}

impl Controls {
    pub fn new(tokenizer: &Tokenizer, template: &str, calls: Option<&CallSyntax>) -> Self {
        let markers = tokenizer.syntax().rules().map(|rule| rule.marker);
        let markers: BTreeSet<_> = markers.collect();
        let is_tag = |spelling: &str| {
            let is_used = markers.contains(spelling) || template.contains(spelling);
            // A template may put such a token together from a role.
            let is_piped = spelling.starts_with("<|") || spelling.starts_with("<｜");
            spelling.starts_with(['<', '['])
                && spelling.ends_with(['>', ']'])
                && (is_piped || is_used)
        };
        let added = tokenizer.inner().get_added_vocabulary().get_added_tokens_decoder();
        let controls = added.iter().filter(|(_, token)| token.special || is_tag(&token.content));
        let by_id: BTreeMap<_, _> =
            controls.map(|(&id, token)| (id, token.content.clone())).collect();

        // Where a template writes no calls, they become part of their message's text.
        let calls = calls.filter(|_| !template.contains("tool_calls"));
        let of_spelled_calls = calls.map(CallSyntax::markers).unwrap_or_default();
        let in_replies = |&(&id, spelling): &(&u32, &String)| {
            let spelling = spelling.as_str();
            tokenizer.is_text(id) && (markers.contains(spelling) || CALL_TAGS.contains(&spelling))
                || of_spelled_calls.contains(&spelling)
        };
        let of_replies = by_id.iter().filter(in_replies).map(|(_, text)| text.clone()).collect();
        let spellings = Vec::from_iter(by_id.values().cloned().collect::<BTreeSet<_>>());
        let initials = spellings.iter().filter_map(|spelling| spelling.chars().next()).collect();
        Self { by_id, spellings, initials, of_replies }
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.by_id.keys().copied()
    }

    pub(super) fn spelling(&self, token: u32) -> Option<&str> {
        self.by_id.get(&token).map(String::as_str)
    }

    /// Each spelling in `text`, as a slice of it and with its offset.
    pub(super) fn find<'a>(&self, text: &'a str) -> impl Iterator<Item = (usize, &'a str)> {
        let starts = text.match_indices(|character| self.initials.contains(&character));
        starts.filter_map(|(at, _)| Some((at, self.at_start(&text[at..])?)))
    }

    /// The shortest spelling that `text` starts with.
    pub(super) fn at_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut candidates = &self.spellings[..];
        for (index, byte) in text.bytes().enumerate() {
            let byte_of = |spelling: &String| spelling.as_bytes().get(index).copied();
            let start = candidates.partition_point(|spelling| byte_of(spelling) < Some(byte));
            let end = candidates.partition_point(|spelling| byte_of(spelling) <= Some(byte));
            candidates = &candidates[start..end];
            if candidates.first()?.len() == index + 1 {
                return Some(&text[..=index]);
            }
        }
        None
    }
}
