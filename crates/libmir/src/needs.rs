/// The files of a model that a job needs, beside `config.json` and its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    /// The safetensors files.
    pub weights: bool,
    /// The tokenizer, the chat template and the generation settings.
    pub text: bool,
}

impl Needs {
    /// What describes the model, and no more.
    pub const CONFIG: Self = Self { weights: false, text: false };
    /// All that it takes to answer a chat.
    pub const ALL: Self = Self { weights: true, text: true };
}
