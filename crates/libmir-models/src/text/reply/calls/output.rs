use libmir_runtime::Delta;
use serde::de::IgnoredAny;

/// The deltas of calls. Only one whose arguments are a JSON object ever ends.
#[derive(Clone, Debug, Default)]
pub(super) struct Output {
    pub deltas: Vec<Delta>,
    pub calls: usize,
    arguments: String,
}

impl Output {
    pub fn begin(&mut self, name: &str) {
        self.deltas.push(Delta::Call(name.into()));
        self.calls += 1;
        self.arguments.clear();
    }

    pub fn push(&mut self, text: &str) {
        self.arguments += text;
        match self.deltas.last_mut() {
            Some(Delta::Arguments(last)) => *last += text,
            _ if text.is_empty() => {}
            _ => self.deltas.push(Delta::Arguments(text.into())),
        }
    }

    pub fn end(&mut self) {
        let text = &self.arguments;
        if text.starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok() {
            self.deltas.push(Delta::CallEnd);
        }
    }
}
