//! The fields of OpenAI's chat completions that say how a conversation becomes a prompt.

use serde_json::{Value, json};

use super::{Chat, Fields, Result, ToolChoice};

impl Chat {
    /// Takes `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort`, `chat_template_kwargs`,
    /// `add_generation_prompt` and `continue_final_message`.
    pub fn take_settings(&mut self, fields: &mut Fields) -> Result<()> {
        for mut tool in fields.take_objects("tools")? {
            tool.allow_only("type", &[json!("function")])?;
            self.add_function(tool.take_object("function")?, "parameters")?;
        }
        self.take_tool_choice(fields)?;
        self.reasoning_effort = fields.take("reasoning_effort")?.or(self.reasoning_effort);
        self.take_template_settings(fields)
    }

    /// Takes the last three of those alone.
    pub fn take_template_settings(&mut self, fields: &mut Fields) -> Result<()> {
        self.variables.extend(fields.take_object("chat_template_kwargs")?.into_rest());
        self.continue_final_message |= fields.take_flag("continue_final_message")?;
        match fields.take("add_generation_prompt")? {
            Some(true) if self.continue_final_message => {
                return Err(fields
                    .invalid("add_generation_prompt", "cannot go with `continue_final_message`"));
            }
            given => self.add_generation_prompt = given.unwrap_or(self.add_generation_prompt),
        }
        Ok(())
    }

    /// Adds a tool that has a `name`, and perhaps a `description`, `strict`, and a schema under `key`.
    pub fn add_function(&mut self, mut function: Fields, key: &str) -> Result<()> {
        let name: String = function.require("name")?;
        let description: String = function.take("description")?.unwrap_or_default();
        let parameters = function.take_value(key).into();
        self.add_tool(&name, &description, parameters, function.take_flag("strict")?);
        Ok(())
    }

    /// Takes `tool_choice` and `parallel_tool_calls`, as either of OpenAI's APIs spells them.
    pub fn take_tool_choice(&mut self, fields: &mut Fields) -> Result<()> {
        self.parallel_calls = fields.take("parallel_tool_calls")?.unwrap_or(self.parallel_calls);
        let Some(choice) = fields.take_value("tool_choice") else { return Ok(()) };
        let allowed = choice.get("allowed_tools").unwrap_or(&choice);
        if let Some(tools) = allowed["tools"].as_array() {
            let names: Vec<_> = tools.iter().filter_map(name_in).collect();
            let is_allowed = |tool: &Value| name_in(tool).is_some_and(|name| names.contains(&name));
            self.tools.iter_mut().for_each(|all| all.retain(is_allowed));
        }
        self.tools.take_if(|tools| tools.is_empty());
        self.tool_choice = match (choice.as_str().or(allowed["mode"].as_str()), name_in(&choice)) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required" | "any"), _) => ToolChoice::Required,
            (_, Some(name)) => ToolChoice::Named(name.into()),
            _ => {
                return Err(fields
                    .invalid("tool_choice", "must be none, auto or required, or name a function"));
            }
        };
        Ok(())
    }
}

fn name_in(tool: &Value) -> Option<&str> {
    tool.get("function").unwrap_or(tool)["name"].as_str()
}
