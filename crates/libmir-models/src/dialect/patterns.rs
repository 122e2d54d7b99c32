//! The patterns by which settings name modules.

use fancy_regex::{Regex, escape};

use super::Module;
use crate::{Result, config::Config};

/// Names that are compared as they are, and regular expressions.
#[derive(Default)]
pub(super) struct Patterns {
    names: Vec<String>,
    expressions: Vec<Regex>,
}

impl Patterns {
    /// Reads the lists under `keys`. An entry is a regular expression after `re:`, a name with `*`
    /// wildcards, or a run of whole parts of a name: `mlp.gate` does not match `mlp.gate_proj`.
    pub(super) fn read(settings: &Config, keys: &[&str]) -> Result<Self> {
        let mut patterns = Self::default();
        for key in keys {
            for entry in settings.texts(key)?.unwrap_or_default() {
                if let Some(expression) = entry.strip_prefix("re:") {
                    patterns.expressions.push(compile(settings, key, expression)?);
                } else if entry.contains('*') {
                    let parts: Vec<_> = entry.split('*').map(escape).collect();
                    patterns.expressions.push(compile(settings, key, &(parts.join(".*") + "$"))?);
                } else {
                    patterns.names.push(format!(".{}.", entry.trim_matches('.')));
                }
            }
        }
        Ok(patterns)
    }

    /// One regular expression, found under `key`.
    pub(super) fn expression(settings: &Config, key: &str, expression: &str) -> Result<Self> {
        Ok(Self { names: Vec::new(), expressions: vec![compile(settings, key, expression)?] })
    }

    pub(super) fn matches(&self, module: &Module) -> bool {
        self.matches_by_name(module) || self.matches_by_expression(module)
    }

    pub(super) fn matches_by_name(&self, module: &Module) -> bool {
        let mut paths = module.names().map(|name| format!(".{name}."));
        paths.any(|path| self.names.iter().any(|name| path.contains(name)))
    }

    /// An expression that exceeds the limit on backtracking matches nothing.
    pub(super) fn matches_by_expression(&self, module: &Module) -> bool {
        let matches = |name: &str, regex: &Regex| regex.is_match(name).unwrap_or(false);
        module.names().any(|name| self.expressions.iter().any(|regex| matches(&name, regex)))
    }
}

/// Like Python's `re.match`, the result matches at the start of a name.
fn compile(settings: &Config, key: &str, expression: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{expression})"))
        .map_err(|_| settings.invalid(key, format!("valid patterns, unlike `{expression}`")))
}
