//! A call that is one JSON object, with its members in any order.

use super::Progress;
use super::json::Json;
use super::output::Output;
use super::pieces::take;
use crate::text::tools::Toolbox;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// It begins behind its opening bracket.
#[derive(Clone, Debug, Default)]
pub(super) struct Object {
    /// With no marker before it, it may as well be an answer. Then it must name a tool, and no more.
    is_bare: bool,
    key: Option<String>,
    /// The key or the value that is being read, and its text so far.
    item: Option<(Json, String)>,
    name: Option<String>,
    /// Those that could not be passed on as they came.
    arguments: Option<String>,
    has_begun: bool,
    is_passing_on: bool,
}

impl Object {
    pub fn new(is_bare: bool) -> Self {
        Self { is_bare, ..Self::default() }
    }

    pub fn read(&mut self, input: &mut &str, toolbox: &Toolbox, output: &mut Output) -> Progress {
        loop {
            let Some((json, text)) = &mut self.item else {
                *input = input.trim_start_matches(|c: char| c.is_whitespace() || ",:".contains(c));
                match input.chars().next() {
                    None => return Progress::Waiting,
                    Some('}') => return self.close(input, output),
                    Some(next) if self.key.is_none() && !"\"'".contains(next) => {
                        return Progress::Failed;
                    }
                    Some(next) => self.begin_item(next, output),
                }
                continue;
            };
            let progress = json.read(input, text);
            if self.is_passing_on {
                output.push(&std::mem::take(text));
            }
            if progress != Progress::Done {
                return progress;
            }
            if self.end_item(toolbox, output).is_none() {
                return Progress::Failed;
            }
        }
    }

    fn begin_item(&mut self, first: char, output: &mut Output) {
        let is_arguments = self.key.as_deref().is_some_and(|key| ARGUMENT_KEYS.contains(&key));
        if let Some(name) =
            self.name.as_ref().filter(|_| is_arguments && first == '{' && !self.has_begun)
        {
            output.begin(name);
            (self.has_begun, self.is_passing_on) = (true, true);
        }
        self.item = Some(Default::default());
    }

    fn end_item(&mut self, toolbox: &Toolbox, output: &mut Output) -> Option<()> {
        let (_, text) = self.item.take()?;
        let (string, is_lenient) =
            (serde_json::from_str::<String>(&text), !self.is_bare || self.has_begun);
        match self.key.take().as_deref() {
            None => {
                let is_known =
                    |key: &str| ["name", "type"].contains(&key) || ARGUMENT_KEYS.contains(&key);
                self.key = Some(string.ok().filter(|key| is_lenient || is_known(key))?);
            }
            Some(_) if std::mem::take(&mut self.is_passing_on) => output.end(),
            Some("name") => {
                self.name =
                    Some(string.ok().filter(|name| is_lenient || toolbox.find(name).is_some())?);
            }
            Some(key) if ARGUMENT_KEYS.contains(&key) && text != "null" => {
                self.arguments = Some(string.unwrap_or(text));
            }
            Some(_) => {}
        }
        Some(())
    }

    fn close(&mut self, input: &mut &str, output: &mut Output) -> Progress {
        let Some(name) = &self.name else { return Progress::Failed };
        take(input, 1);
        if !self.has_begun {
            output.begin(name);
            output.push(self.arguments.as_deref().map_or("{}", str::trim));
            output.end();
        }
        Progress::Done
    }
}
