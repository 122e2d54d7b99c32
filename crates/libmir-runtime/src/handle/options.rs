use std::fmt;
use std::time::Duration;

/// What one step of the engine did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepReport {
    /// How long the engine's thread spent in it.
    pub duration: Duration,
    /// The tokens that it added to answers.
    pub tokens: usize,
    /// The answers that it ended because nobody reads them.
    pub cancelled: usize,
}

type Observer = Box<dyn FnMut(StepReport) + Send>;

/// The bounds of an [`EngineHandle`](crate::EngineHandle).
#[non_exhaustive]
pub struct HandleOptions {
    /// The answers that may wait beside a full batch. Default: 512.
    pub max_waiting: usize,
    /// A stream breaks off when it has this many unread tokens for each of its answers.
    /// Default: 65,536.
    pub max_unread: usize,
    /// Called on the engine's thread after each step, before its updates can be read.
    pub observer: Option<Observer>,
}

impl Default for HandleOptions {
    fn default() -> Self {
        Self { max_waiting: 512, max_unread: 1 << 16, observer: None }
    }
}

impl HandleOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`max_waiting`](Self::max_waiting).
    #[must_use]
    pub fn with_max_waiting(self, max_waiting: usize) -> Self {
        Self { max_waiting, ..self }
    }

    /// Sets [`max_unread`](Self::max_unread).
    #[must_use]
    pub fn with_max_unread(self, max_unread: usize) -> Self {
        Self { max_unread, ..self }
    }

    /// Sets [`observer`](Self::observer).
    #[must_use]
    pub fn with_observer(self, observer: impl FnMut(StepReport) + Send + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }
}

impl fmt::Debug for HandleOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("HandleOptions")
            .field("max_waiting", &self.max_waiting)
            .field("max_unread", &self.max_unread)
            .finish_non_exhaustive()
    }
}
