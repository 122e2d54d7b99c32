use jiff::civil::DateTime;
use serde_json::{Map, Value, json};

use super::message::{Message, Role};
use super::{Effort, ToolChoice};

/// A conversation, and all else that a chat template is given.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The messages as transformers takes them: objects with `role`, `content` and so on.
    pub messages: Vec<Value>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Value>>,
    /// Whether the reply calls them. Default: the model decides.
    pub tool_choice: ToolChoice,
    /// Whether the reply may hold several calls. Default: true.
    pub parallel_calls: bool,
    /// Sets the variables by which the template steers reasoning, unless they are given.
    pub reasoning_effort: Option<Effort>,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether the text ends by opening the model's turn. Default: true.
    pub add_generation_prompt: bool,
    /// Whether the text ends within the last message, which the model then goes on with. It takes the
    /// place of `add_generation_prompt`. Default: false.
    pub continue_final_message: bool,
    /// Picks one of several templates. Default: `tool_use` if there are tools and the model has
    /// such a template, and otherwise `default`.
    pub template_name: Option<String>,
    /// What `strftime_now` formats. Default: the local time.
    pub time: Option<DateTime>,
    /// The longest text that the template may give. It is stopped early if it writes far more.
    /// Default: no limit but its steps.
    pub max_bytes: Option<usize>,
}

impl Default for Chat {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            reasoning_effort: None,
            continue_final_message: false,
            variables: Map::new(),
            add_generation_prompt: true,
            template_name: None,
            time: None,
            max_bytes: None,
        }
    }
}

impl Chat {
    /// A conversation with no messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a message of plain text.
    #[must_use]
    pub fn with_message(mut self, role: &str, content: &str) -> Self {
        self.messages.push(json!({ "role": role, "content": content }));
        self
    }

    /// Appends a message, in the form that templates take. A tool's result gets the name of its call,
    /// and its place in the order of the calls, by which many templates pair them.
    pub fn push(&mut self, mut message: Message) {
        let mut place = self.messages.len();
        let turn = self.messages.iter().rposition(|earlier| earlier["role"] != "tool");
        if let Some((turn, id)) = turn.zip(message.tool_call_id.as_deref())
            && let Some(calls) = self.messages[turn]["tool_calls"].as_array()
            && let Some(number) = calls.iter().position(|call| call["id"] == id)
        {
            let is_later = |result: &Value| {
                calls[number + 1..].iter().any(|call| call["id"] == result["tool_call_id"])
            };
            let is_repeated = calls[number + 1..].iter().any(|call| call["id"] == id);
            if !is_repeated {
                place = turn
                    + 1
                    + self.messages[turn + 1..].partition_point(|result| !is_later(result));
                message.name =
                    message.name.or(calls[number]["function"]["name"].as_str().map(String::from));
            }
        }
        self.messages.insert(place, message.into_json());
    }

    /// Offers a tool whose arguments meet the JSON schema `parameters`. If it `is_strict`, a grammar
    /// holds them to that.
    pub fn add_tool(&mut self, name: &str, description: &str, parameters: Value, is_strict: bool) {
        // Templates look into the schema even of a tool that takes nothing.
        let none = || json!({"type": "object", "properties": {}});
        let parameters = if parameters.is_null() { none() } else { parameters };
        let mut function =
            json!({"name": name, "description": description, "parameters": parameters});
        if is_strict {
            function["strict"] = true.into();
        }
        self.tools.get_or_insert_default().push(json!({"type": "function", "function": function}));
    }

    /// The tools that the prompt lists.
    pub(super) fn listed_tools(&self) -> Option<&Vec<Value>> {
        self.tools.as_ref().filter(|_| self.tool_choice != ToolChoice::None)
    }

    /// Puts a system message first, unless the conversation starts with one.
    #[must_use]
    pub fn with_default_system(mut self, text: &str) -> Self {
        if self.messages.first().is_none_or(|first| first["role"] != "system") {
            self.messages.insert(0, Message::new(Role::System, text).into_json());
        }
        self
    }

    /// Sets one of the [`variables`](Self::variables).
    #[must_use]
    pub fn with_variable(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// All that the caller gives to the template, by variable name, with these `messages`.
    pub(super) fn context(&self, messages: Vec<Value>) -> Map<String, Value> {
        let mut context = self.variables.clone();
        context.insert("messages".into(), messages.into());
        context.insert("tools".into(), json!(self.listed_tools()));
        let opens_turn = self.add_generation_prompt && !self.continue_final_message;
        context.insert("add_generation_prompt".into(), opens_turn.into());
        context.entry("documents").or_insert(Value::Null);
        context
    }
}
