//! How a conversation becomes a prompt.

use std::path::PathBuf;

use libmir::LoadOptions;
use libmir_models::text::CallSyntax;
use serde_json::{Map, Value};

#[derive(clap::Args)]
pub struct TemplateArgs {
    /// A Jinja file that takes the place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Variables of the template, as in '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// How the model writes calls of tools [default: as its template shows]
    #[arg(long, value_name = "NAME", value_parser = call_syntax)]
    call_syntax: Option<&'static CallSyntax>,
}

impl TemplateArgs {
    pub fn apply(&self, mut options: LoadOptions) -> LoadOptions {
        options.chat_template.clone_from(&self.chat_template);
        options.template_variables = self.chat_template_kwargs.clone().unwrap_or_default();
        options.call_syntax = self.call_syntax;
        options
    }
}

fn call_syntax(name: &str) -> Result<&'static CallSyntax, String> {
    let names = Vec::from_iter(CallSyntax::all().iter().map(CallSyntax::name));
    CallSyntax::named(name).ok_or_else(|| format!("expected one of {}", names.join(", ")))
}
