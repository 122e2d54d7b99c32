//! Follows a [`CallSyntax`] from the marker that opens some calls to the first text that is none.

use std::sync::Arc;

use libmir_runtime::Delta;

use super::Progress;
use super::json::Json;
use super::object::Object;
use super::output::Output;
use super::pieces::{Match, any_follows, follows, starts, take};
use super::tags::Tagged;
use crate::text::tools::{CallSyntax, Form, MAX_NAME_BYTES, Notation, Toolbox, is_in_name};

/// The calls that a reply may hold.
#[derive(Clone, Debug)]
pub(in crate::text) struct Calls {
    pub syntax: &'static CallSyntax,
    pub toolbox: Arc<Toolbox>,
}

#[derive(Clone, Debug)]
enum Stage {
    /// Among the pieces around calls.
    Between,
    Object(Box<Object>),
    Name,
    /// Before arguments that are one value.
    Named,
    Json(Json),
    Tags(String, Tagged),
}

#[derive(Clone, Debug)]
pub(in crate::text::reply) struct Reader {
    calls: Calls,
    stage: Stage,
    output: Output,
    /// What has been read of a call that has not begun. If none does, it was text after all.
    unproven: Option<String>,
}

impl Reader {
    pub fn new(calls: Calls) -> Self {
        Self {
            calls,
            stage: Stage::Between,
            output: Output::default(),
            unproven: Some(String::new()),
        }
    }

    /// Reads the body of a message whose `header` addresses a tool.
    pub fn addressed(calls: &Calls, header: &str) -> Option<Self> {
        let prefix = *calls.syntax.call[0].last().filter(|_| calls.syntax.openers.is_empty())?;
        let recipient = header.split_once("to=")?.1.split(|c| !is_in_name(c)).next()?;
        let name = recipient.split("to=").next()?.trim_start_matches(prefix);
        let is_tool = recipient.starts_with(prefix) || calls.toolbox.find(name).is_some();
        let mut reader = Self { stage: Stage::Named, unproven: None, ..Self::new(calls.clone()) };
        reader.output.begin(name);
        is_tool.then_some(reader)
    }

    pub fn has_called(&self) -> bool {
        self.output.calls > 0
    }

    /// Takes what it can of `held`. Once the calls are over, it gives back what it took in error.
    pub fn read(
        &mut self,
        held: &mut String,
        is_last: bool,
        deltas: &mut Vec<Delta>,
    ) -> Option<String> {
        let (mut input, mut progress) = (held.as_str(), Progress::Done);
        while progress == Progress::Done {
            let (before, calls) = (input, self.output.calls);
            progress = self.advance(&mut input, is_last);
            self.unproven
                .iter_mut()
                .for_each(|text| *text += &before[..before.len() - input.len()]);
            if self.output.calls > calls {
                self.unproven = None;
            }
        }
        held.drain(..held.len() - input.len());
        deltas.append(&mut self.output.deltas);
        let unproven = self.unproven.as_deref().unwrap_or_default();
        match progress {
            Progress::Failed => Some(unproven.into()),
            _ if is_last && unproven.starts_with('{') => Some(unproven.into()),
            _ if is_last => {
                // The start of a call that was cut off is no text.
                held.clear();
                Some(String::new())
            }
            _ => None,
        }
    }

    /// It is done whenever it reaches another stage.
    fn advance(&mut self, input: &mut &str, is_last: bool) -> Progress {
        let (toolbox, mut text) = (&self.calls.toolbox, String::new());
        let calls = self.output.calls;
        let progress = match &mut self.stage {
            Stage::Between => return self.skip_piece(input),
            Stage::Name => return self.read_name(input),
            Stage::Named => return self.begin_value(input),
            Stage::Object(object) => object.read(input, toolbox, &mut self.output),
            Stage::Json(json) => json.read(input, &mut text),
            Stage::Tags(name, tags) => {
                tags.read(input, is_last, |key| toolbox.kinds(name, key), &mut text)
            }
        };
        self.output.push(&text);
        if progress == Progress::Done && !matches!(self.stage, Stage::Object(_)) {
            self.output.end();
        }
        // What is left of a garbled call may be its closing pieces.
        let is_text = self.unproven.is_some() && self.output.calls == calls;
        if progress == Progress::Waiting || progress == Progress::Failed && is_text {
            return progress;
        }
        self.stage = Stage::Between;
        Progress::Done
    }

    fn skip_piece(&mut self, input: &mut &str) -> Progress {
        let syntax = self.calls.syntax;
        if syntax.openers.is_empty() {
            return Progress::Failed;
        }
        *input = input.trim_start();
        let closing = syntax.closing().filter(|_| self.unproven.is_none());
        let object = matches!(syntax.form, Form::Object(_)).then_some("{");
        let openers = syntax.opening().chain(object).map(|piece| (piece, true));
        let pieces = openers.chain(closing.map(|piece| (piece, false)));
        let matches = pieces.map(|(piece, opens)| (starts(input, piece), piece, opens));
        // A piece may be the start of a longer one.
        let found = matches.max_by_key(|&(found, ..)| (found == Match::Maybe, found));
        let (piece, opens) = match found {
            Some((Match::Yes(_), piece, opens)) => (piece, opens),
            Some((Match::Maybe, ..)) => return Progress::Waiting,
            _ => return Progress::Failed,
        };
        if object == Some(piece) {
            let is_bare = self.unproven.as_ref().is_none_or(String::is_empty);
            self.stage = Stage::Object(Object::new(is_bare).into());
        } else if object.is_none() && syntax.call[0].last() == Some(&piece) {
            self.stage = Stage::Name;
        }
        if opens {
            self.unproven.get_or_insert_default();
        }
        take(input, piece.len());
        Progress::Done
    }

    /// A name counts once all that must follow it has.
    fn read_name(&mut self, input: &mut &str) -> Progress {
        let syntax = self.calls.syntax;
        let Form::Named { id_marker, after_name, arguments } = &syntax.form else {
            return Progress::Failed;
        };
        *input = input.trim_start();
        let mut rest = *input;
        let name = take_word(&mut rest);
        match id_marker.map_or(Match::No, |marker| starts(rest, marker)) {
            Match::Yes(length) => {
                take(&mut rest, length);
                take_word(&mut rest);
            }
            Match::Maybe => return Progress::Waiting,
            Match::No => {}
        }
        let (stage, start) = match arguments {
            Notation::Tags(tags) => {
                let tags = Tagged::new(tags, syntax.call[1]);
                let start = tags.may_start(rest);
                (Stage::Tags(name.into(), tags), start)
            }
            _ => (Stage::Named, follows(rest, &["{"])),
        };
        let after = if after_name.is_empty() { Match::No } else { follows(rest, after_name) };
        match after.max(start.min(Match::Yes(0))) {
            Match::Yes(length) if !name.is_empty() => *input = &rest[length..],
            Match::Maybe => return Progress::Waiting,
            _ => return Progress::Failed,
        }
        self.output.begin(name);
        self.stage = stage;
        Progress::Done
    }

    /// A call that goes on with its end has no arguments.
    fn begin_value(&mut self, input: &mut &str) -> Progress {
        *input = input.trim_start();
        match (any_follows(input, ["{"]), &self.calls.syntax.form) {
            (Match::Maybe, _) => return Progress::Waiting,
            (Match::Yes(_), Form::Named { arguments: Notation::Bare(quote), .. }) => {
                self.stage = Stage::Json(Json::new(Some(quote)));
            }
            (Match::Yes(_), _) => self.stage = Stage::Json(Json::default()),
            (Match::No, _) => {
                self.output.push("{}");
                self.output.end();
                self.stage = Stage::Between;
            }
        }
        Progress::Done
    }
}

fn take_word<'a>(text: &mut &'a str) -> &'a str {
    let near = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
    take(text, near.find(|c| !is_in_name(c)).unwrap_or(near.len()))
}
