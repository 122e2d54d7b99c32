use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::schema::{Kinds, Schema};
use crate::text::{Error, Result};

/// The most tools that a chat may offer.
pub const MAX_TOOLS: usize = 1024;
pub(in crate::text) const MAX_NAME_BYTES: usize = 256;

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none, and its prompt lists none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

#[derive(Debug, PartialEq)]
pub(in crate::text) struct Tool {
    pub name: String,
    pub parameters: Value,
    /// Whether a grammar holds its arguments to that schema.
    pub is_enforced: bool,
}

/// The tools that one reply may call.
#[derive(Debug, PartialEq)]
pub(in crate::text) struct Toolbox {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub is_parallel: bool,
}

impl Toolbox {
    /// There is none without tools.
    pub fn new(given: &[Value], choice: ToolChoice, is_parallel: bool) -> Result<Option<Self>> {
        if given.len() > MAX_TOOLS {
            return Err(Error::field("tools", format!("may list at most {MAX_TOOLS} tools")));
        }
        let is_forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
        let (mut tools, mut names) = (Vec::new(), BTreeSet::new());
        for (index, tool) in given.iter().enumerate() {
            let refuse = |cause| Error::field(format!("tools[{index}]"), cause);
            let tool = Tool::read(tool, is_forced).map_err(refuse)?;
            if !names.insert(tool.name.clone()) {
                return Err(refuse("has the name of an earlier tool"));
            }
            tools.push(tool);
        }
        if let ToolChoice::Named(name) = &choice {
            tools.retain(|tool| tool.name == *name);
        }
        if tools.is_empty() && is_forced {
            return Err(Error::field("tool_choice", "asks for a tool that `tools` lacks"));
        }
        let is_parallel = is_parallel && !matches!(choice, ToolChoice::Named(_));
        Ok((!tools.is_empty()).then_some(Self { tools, choice, is_parallel }))
    }

    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// What the argument `key` of the tool `name` may be, where its text does not tell.
    pub fn kinds(&self, name: &str, key: &str) -> Kinds {
        let kinds = |tool: &Tool| Schema::new(&tool.parameters).kinds(key, tool.is_enforced);
        self.find(name).map_or(Kinds::ANY, kinds)
    }
}

impl Tool {
    fn read(tool: &Value, is_forced: bool) -> Result<Self, &'static str> {
        let function = tool.get("function").unwrap_or(tool);
        let name = function["name"].as_str().ok_or("must have a name")?;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_in_name) {
            return Err("must have a name of 1 to 256 bytes, with no space, quote or bracket");
        }
        let parameters = match &function["parameters"] {
            Value::Null => {
                json!({"type": "object", "properties": {}, "additionalProperties": false})
            }
            schema @ Value::Object(_) => schema.clone(),
            _ => return Err("must have a JSON schema as its parameters"),
        };
        Ok(Self {
            name: name.into(),
            parameters,
            is_enforced: is_forced || function["strict"] == true,
        })
    }
}

/// Whether every syntax can tell the character from the end of a tool's name.
pub(in crate::text) fn is_in_name(character: char) -> bool {
    !character.is_whitespace() && !character.is_control() && !"<>[]{}\"'`\\".contains(character)
}
