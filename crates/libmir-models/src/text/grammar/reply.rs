//! The grammar of a whole reply: its reasoning, and then an answer or calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::json;

use super::lark::{ANY_TEXT, Lark, MAX_BYTES, literal};
use super::{Grammar, arguments};
use crate::text::reply::Calls;
use crate::text::syntax::{State, Syntax};
use crate::text::tools::{Form, Tool, ToolChoice};
use crate::text::{Error, Result, Tokenizer};

/// The name under which a caller's own Lark grammar is embedded.
const GIVEN: &str = "given";

/// What is known of a reply before its first token.
pub(in crate::text) struct Outline<'a> {
    pub syntax: &'static Syntax,
    /// Where the prompt has left it.
    pub state: State,
    pub answer: Option<&'a Grammar>,
    pub calls: Option<&'a Calls>,
}

impl Outline<'_> {
    /// Whether anything holds the reply to a grammar.
    pub fn is_bound(&self) -> bool {
        let mut tools = self.calls.iter().flat_map(|calls| &calls.toolbox.tools);
        self.answer.is_some() || tools.any(|tool| tool.is_enforced)
    }

    pub(super) fn grammar(&self, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
        let mut lark = Lark::new(tokenizer);
        let (thought, body) = (self.thought(&mut lark), self.body(&mut lark)?);
        let given = match self.answer {
            Some(Grammar::Lark(given)) => Some(given),
            _ => None,
        };
        if lark.text.len() + given.map_or(0, String::len) > MAX_BYTES {
            return Err(self.refusal(format_args!("it is over the limit of {MAX_BYTES} bytes")));
        }
        let mut whole =
            TopLevelGrammar::from_lark(format!("start: {thought} {body}\n{}", lark.text));
        let given = given.cloned().map(GrammarWithLexer::from_lark);
        whole
            .grammars
            .extend(given.map(|given| GrammarWithLexer { name: Some(GIVEN.into()), ..given }));
        Ok(whole)
    }

    pub(super) fn refusal(&self, cause: impl ToString) -> Error {
        Error::Grammar { is_of_tools: self.answer.is_none(), cause: cause.to_string() }
    }

    /// The reasoning that may or must come first.
    fn thought(&self, lark: &mut Lark) -> String {
        let [open, [close, after @ ..]] = self.syntax.thought else { return String::new() };
        let text = match lark.token(close) {
            Some(token) => format!("{ANY_TEXT} {token}"),
            None => lark.until_spelled(close),
        };
        let gap = if self.syntax.before_answer.is_empty() { r"/\n{1,2}/?" } else { "" };
        let rest = format!("{text} {} {gap}", lark.pieces(after));
        match self.state {
            State::Start => format!("({} {rest})?", lark.pieces(open)),
            State::Opening | State::Reasoning => rest,
            State::Gap => gap.into(),
            _ => String::new(),
        }
    }

    fn body(&self, lark: &mut Lark) -> Result<String> {
        let before =
            lark.pieces(if self.state == State::Answer { &[] } else { self.syntax.before_answer });
        let answer = self.answer.map(|grammar| self.answer(grammar, lark)).transpose()?;
        let Some(calls) = self.calls else {
            return Ok(format!("{before} {}", answer.unwrap_or_default()));
        };

        // Calls are written without their first piece, which may also end some text.
        let opening = [calls.syntax.section[0], calls.syntax.call[0]].concat();
        let (first, rest) = opening.split_at(opening.len().min(1));
        let rest = self.calls(calls, rest, lark)?;
        let mut alternatives = vec![format!("{} {rest}", lark.pieces(first))];
        match (&calls.toolbox.choice, answer, first) {
            (ToolChoice::Required | ToolChoice::Named(_), ..) => {}
            (_, Some(answer), _) => alternatives.push(format!("{before} {answer}")),
            _ if calls.syntax.openers.is_empty() => {
                alternatives.push(format!("{before} {ANY_TEXT}"))
            }
            (.., [marker]) => {
                // Text must not spell a call, which the grammar would not hold to its schema.
                let others = calls.syntax.openers.iter().map(|rule| literal(rule.marker));
                let others = Vec::from_iter(others).join(" | ");
                let text =
                    lark.terminal(&format!("{ANY_TEXT} & ~({ANY_TEXT} ({others}) {ANY_TEXT})"));
                let lead = lark.until(&text, "", marker);
                alternatives = vec![format!("{lead} {rest}"), text];
            }
            _ => alternatives.push(r"/\s*[^\s{](?s:.*)/".into()),
        }
        Ok(lark.either(alternatives))
    }

    fn answer(&self, grammar: &Grammar, lark: &mut Lark) -> Result<String> {
        let object = json!({"type": "object"});
        Ok(match grammar {
            Grammar::JsonObject => lark.json(&object, &object),
            Grammar::JsonSchema(schema) if schema.is_object() || schema.is_boolean() => {
                lark.json(schema, schema)
            }
            Grammar::JsonSchema(_) => return Err(self.refusal("a JSON schema must be an object")),
            Grammar::Regex(pattern) => {
                lark.terminal(&format!("/(?:{})/", regex_to_lark(pattern, "d")))
            }
            Grammar::Choice(texts) if texts.is_empty() => {
                return Err(self.refusal("it has no choice"));
            }
            Grammar::Choice(texts) => {
                lark.terminal(&Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | "))
            }
            Grammar::Lark(_) => format!("@{GIVEN}"),
        })
    }

    /// All calls, from these pieces of the first on.
    fn calls(
        &self,
        Calls { syntax, toolbox }: &Calls,
        opening: &[&str],
        lark: &mut Lark,
    ) -> Result<String> {
        let bodies = toolbox.tools.iter().map(|tool| call(&syntax.form, tool, lark));
        let bodies = bodies.collect::<Result<Vec<_>, _>>().map_err(|keyword| Error::Grammar {
            is_of_tools: true,
            cause: format!(
                "this model's calls cannot meet `{keyword}` at the top of a tool's schema"
            ),
        })?;
        let body = format!("{} {}", lark.either(bodies), lark.pieces(syntax.call[1]));
        let next = lark.pieces(&[syntax.separator, syntax.call[0]].concat());
        let more = if toolbox.is_parallel && !syntax.is_single {
            format!("({next} {body})*")
        } else {
            String::new()
        };
        let [opening, closing] = [opening, syntax.section[1]].map(|pieces| lark.pieces(pieces));
        Ok(lark.rule(&format!("{opening} {body} {more} {closing}")))
    }
}

/// One call of `tool`, without the pieces around it.
fn call(form: &Form, tool: &Tool, lark: &mut Lark) -> Result<String, String> {
    Ok(match form {
        Form::Object(key) => {
            // As one schema, it can share its start with an answer in JSON.
            let root = arguments::schema(tool);
            let properties = json!({"name": {"const": tool.name}, *key: root});
            let call = json!({"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false});
            lark.json(&call, &root)
        }
        Form::Named { id_marker, after_name, arguments } => {
            let id = id_marker.and_then(|marker| lark.token(marker));
            let id = id.map(|marker| format!("({marker} /[A-Za-z0-9]{{9}}/)?")).unwrap_or_default();
            let head = format!("{} {id} {}", literal(&tool.name), lark.pieces(after_name));
            format!("{head} {}", arguments::write(lark, arguments, tool)?)
        }
    })
}
