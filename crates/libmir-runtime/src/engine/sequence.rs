use std::sync::Arc;
use std::time::Instant;

use uuid::Uuid;

use super::rules::Rules;
use super::text::TextStream;
use super::{Event, FinishReason, Prompt, RequestId, RequestOptions, Usage};
use crate::backend::{
    EmbeddingSpan, Input, Limits, LogProbabilities, Penalties, SamplingLogits, SequenceStep,
    check_log_probabilities,
};
use crate::error::{Error, Result, check_positive, check_setting};
use crate::kv::{BlockTable, Extra, PrefixCursor};

/// A request from its submission until its pages are free.
pub(super) struct Sequence {
    pub id: RequestId,
    /// The prompt, and the answer as far as it has been read.
    pub tokens: Vec<u32>,
    spans: Vec<EmbeddingSpan>,
    /// The prompt's own, then one for each span, and then any for the scope.
    pub extras: Vec<Extra>,
    pub cache_scope: Option<Arc<[u8]>>,
    pub prompt_length: usize,
    /// Counts the tokens that have been enqueued. Empty while the request waits.
    pub table: BlockTable,
    pub cursor: PrefixCursor,
    /// The request that it was forked from.
    pub source: Option<RequestId>,
    /// What it did not have to compute, known from its first admission on.
    pub cached_tokens: Option<usize>,
    /// The steps in flight that write its pages.
    pub unread: usize,
    pub has_ended: bool,
    /// The table's count in the last step that the limits allow.
    last_length: usize,
    /// The reason to give after that step.
    last_reason: FinishReason,
    deadline: Option<Instant>,
    sampling: SamplingLogits,
    penalties: Option<Penalties>,
    log_probabilities: Option<usize>,
    rules: Rules,
    stop_tokens: Vec<u32>,
    text: TextStream,
}

impl Sequence {
    /// Refuses a request that could not run to its end, even alone.
    pub fn new(
        id: RequestId,
        prompt: Prompt,
        mut options: RequestOptions,
        vocabulary: usize,
        limits: &Limits,
    ) -> Result<Self> {
        limits.check_tokens(&prompt.tokens)?;
        limits.check_spans(&prompt.spans, 0..prompt.tokens.len())?;
        options.log_probabilities.map_or(Ok(()), check_log_probabilities)?;
        let prompt_length = prompt.tokens.len();
        let max_tokens = max_tokens(&options, prompt_length)?;
        let (last_length, last_reason) = last_step(prompt_length, max_tokens, limits)?;
        let rules = Rules::take(&mut options, prompt_length, max_tokens, vocabulary, limits)?;
        let mut extras = prompt.extras;
        extras.extend(prompt.spans.iter().map(EmbeddingSpan::extra));
        extras.extend(options.cache_scope.clone().map(|scope| Extra::new(0, "cache scope", scope)));
        Ok(Self {
            id,
            tokens: prompt.tokens,
            spans: prompt.spans,
            extras,
            cache_scope: options.cache_scope,
            prompt_length,
            table: BlockTable::new(),
            cursor: PrefixCursor::default(),
            source: None,
            cached_tokens: None,
            unread: 0,
            has_ended: false,
            last_length,
            last_reason,
            deadline: options.max_time.and_then(|time| Instant::now().checked_add(time)),
            sampling: options.sampling.map_or(SamplingLogits::None, SamplingLogits::from),
            penalties: Some(options.penalties).filter(|penalties| !penalties.is_neutral()),
            log_probabilities: options.log_probabilities,
            rules,
            stop_tokens: options.stop_tokens,
            text: TextStream::new(id, options.decoder, options.stop_strings)?,
        })
    }

    /// Its prompt with the answer so far.
    pub fn to_prompt(&self) -> Prompt {
        let added = self.spans.len() + usize::from(self.cache_scope.is_some());
        let extras = self.extras[..self.extras.len() - added].to_vec();
        Prompt { tokens: self.tokens.clone(), spans: self.spans.clone(), extras }
    }

    /// The longest start of at most `length` tokens that splits no span.
    pub fn whole_length(&self, length: usize) -> usize {
        let next = self.spans.get(self.spans_before(length));
        next.map_or(length, |span| span.positions().start.min(length))
    }

    /// How many spans lie wholly within the first `length` tokens.
    fn spans_before(&self, length: usize) -> usize {
        self.spans.partition_point(|span| span.positions().end <= length)
    }

    /// The rows that it could run now: the known tokens, or else the one that is being sampled.
    pub fn pending_rows(&self) -> usize {
        let enqueued = self.table.token_count();
        if enqueued == self.last_length { 0 } else { (self.tokens.len() - enqueued).max(1) }
    }

    /// Whether its next mask depends on a token that has not been read.
    pub fn awaits_mask(&self) -> bool {
        self.rules.is_constrained()
            && self.table.token_count() == self.tokens.len()
            && self.pending_rows() > 0
    }

    /// Whether it may outgrow its pages at all.
    pub fn may_need_page(&self, page_size: usize) -> bool {
        self.table.pages().len() * page_size < self.last_length
    }

    /// Whether its next row starts a page that it does not have.
    pub fn needs_page(&self, page_size: usize) -> bool {
        self.table.pages().len() * page_size == self.table.token_count() && self.pending_rows() > 0
    }

    /// Its part in a step that runs the last `rows` tokens of its table.
    pub fn step(&self, rows: usize) -> SequenceStep<'_> {
        let length = self.table.token_count();
        let input = self.tokens.get(length - rows..length).map_or(Input::Sampled, Input::Tokens);
        let id = Uuid::from_u128(self.id.0.into());
        let spans = &self.spans[self.spans_before(length - rows)..self.spans_before(length)];
        let step =
            SequenceStep::new(id, input, &self.table, SamplingLogits::None).with_spans(spans);
        if length < self.tokens.len() {
            return step;
        }
        SequenceStep {
            sampling: self.sampling,
            penalties: self.penalties,
            prompt_length: self.prompt_length,
            biases: &self.rules.biases,
            allowed: self.rules.allowed(),
            log_probabilities: self.log_probabilities,
            ..step
        }
    }

    /// Takes the next token, and says why the answer ends with it, if it does.
    pub fn accept(
        &mut self,
        token: u32,
        log_probabilities: Option<LogProbabilities>,
        limits: &Limits,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        if self.stop_tokens.contains(&token) {
            return Ok(Some(FinishReason::Stop(token)));
        }
        let (event, stop) = self.text.push(token, log_probabilities)?;
        self.tokens.push(token);
        events.push(event);
        if let Some(index) = stop {
            return Ok(Some(FinishReason::StopString(index)));
        }
        if self.tokens.len() > self.last_length {
            return Ok(Some(self.last_reason));
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Ok(Some(FinishReason::Length));
        }
        self.rules.advance(token, limits).map(|()| None)
    }

    /// Ends the request, and gives its last event.
    pub fn finish(&mut self, outcome: Result<FinishReason>) -> Event {
        self.has_ended = true;
        let usage = Usage {
            prompt_tokens: self.prompt_length,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            generated_tokens: self.tokens.len() - self.prompt_length,
        };
        self.text.finish(outcome, usage)
    }
}

/// The lower of a request's two limits on the length of its answer.
fn max_tokens(options: &RequestOptions, prompt_tokens: usize) -> Result<Option<usize>> {
    let Some(length) = options.max_length else { return Ok(options.max_tokens) };
    check_setting("max_length", length, length > prompt_tokens, "more than the prompt's tokens")?;
    Ok(Some(options.max_tokens.unwrap_or(usize::MAX).min(length - prompt_tokens)))
}

/// The length of a request's last step, and what ends it there. The answer's last token is never
/// fed back, so it needs no place in the cache.
fn last_step(
    prompt_tokens: usize,
    max_tokens: Option<usize>,
    limits: &Limits,
) -> Result<(usize, FinishReason)> {
    let Limits { page_size, page_count, max_context, .. } = *limits;
    let (length, reason) = match max_tokens {
        Some(max_tokens) => {
            check_positive("max_tokens", max_tokens)?;
            (prompt_tokens.saturating_add(max_tokens - 1), FinishReason::Length)
        }
        None => (prompt_tokens.max(page_size * page_count), FinishReason::Context),
    };
    let (length, reason) =
        if length > max_context { (max_context, FinishReason::Context) } else { (length, reason) };
    let needed = length.div_ceil(page_size);
    if needed > page_count {
        let new_tokens = length - prompt_tokens + 1;
        return Err(Error::RequestTooLarge {
            prompt_tokens,
            new_tokens,
            needed,
            page_size,
            page_count,
        });
    }
    Ok((length, reason))
}
