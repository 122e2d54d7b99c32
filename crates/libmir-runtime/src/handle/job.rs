use crate::engine::{Prompt, RequestOptions};

/// A prompt, and the answers to it that are wanted. They share its pages, so it is computed once.
#[derive(Debug)]
pub struct Job {
    pub(super) prompt: Prompt,
    pub(super) answers: Vec<RequestOptions>,
}

impl Job {
    /// There is an answer for each of the options.
    pub fn new(
        prompt: impl Into<Prompt>,
        answers: impl IntoIterator<Item = RequestOptions>,
    ) -> Self {
        Self { prompt: prompt.into(), answers: answers.into_iter().collect() }
    }
}
