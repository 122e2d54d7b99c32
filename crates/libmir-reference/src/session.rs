use std::{
    collections::{HashMap, VecDeque},
    fmt,
};

use libmir_models::Image;
use libmir_runtime::{
    Error as RuntimeError, SessionOptions, Uuid,
    backend::{
        EmbeddingSpan, Executor, Input, Limits, MAX_STEPS_IN_FLIGHT, NO_TOKEN, Positions, Readback,
        SamplingLogits, SequenceStep, Step, StepOutput,
    },
};

use crate::{
    Error, ReferenceModel, Result,
    attention::KvCache,
    logits::{adjust_logits, apply_mask, log_probabilities},
    sampler::{best_candidates, choose_token},
    slots::{Place, Slots},
};

/// A model with a KV pool. A step runs when it is enqueued, and its output waits to be read.
///
/// The content of a span is values, or an [`Image`] if the model has a vision tower.
pub struct ReferenceSession {
    model: ReferenceModel,
    limits: Limits,
    caches: Vec<KvCache>,
    /// The token in each slot of the caches.
    tokens: Slots<u32>,
    /// What the previous step sampled.
    sampled: HashMap<Uuid, u32>,
    unread: VecDeque<StepOutput>,
}

impl ReferenceSession {
    /// Starts a session. Its KV pool takes memory only as tokens are written to it.
    pub fn new(model: &ReferenceModel, options: SessionOptions) -> Result<Self> {
        let spec = model.spec();
        let limits = Limits::new(&options, spec.vocabulary, spec.hidden_size, spec.max_context)?;
        Ok(Self {
            model: model.clone(),
            limits,
            caches: spec.layers.iter().map(|_| KvCache::new(&limits)).collect(),
            tokens: Slots::new(limits.page_size),
            sampled: HashMap::new(),
            unread: VecDeque::new(),
        })
    }

    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let (tokens, places) = self.gather(step)?;
        places.iter().zip(&tokens).for_each(|(&place, &token)| self.tokens.set(place, token));
        let mut embedded = self.model.embed(&tokens)?;
        let ends = self.apply_spans(step, &mut embedded)?;
        let hidden = self.model.forward(embedded, &places, &ends, &mut self.caches)?;
        let last_hidden = last_rows(step, &hidden, self.limits.hidden_size);
        let last_logits = self.model.logits(&last_hidden)?;

        let mut output = self.sample(step, &last_logits);
        output.values = match step.readback {
            Readback::Nothing => Vec::new(),
            Readback::Logits(Positions::Last) => last_logits,
            Readback::Logits(Positions::All) => self.model.logits(&hidden)?,
            Readback::Hidden(Positions::Last) => last_hidden,
            Readback::Hidden(Positions::All) => hidden,
        };
        Ok(output)
    }

    /// The step's new tokens and their places, sequence after sequence.
    fn gather<'a>(&self, step: &Step<'a>) -> Result<(Vec<u32>, Vec<Place<'a>>)> {
        let (mut tokens, mut places) = (Vec::new(), Vec::new());
        for sequence in step.sequences {
            let (id, table) = (sequence.id, sequence.table);
            match sequence.input {
                Input::Tokens(new) => tokens.extend(new),
                Input::Sampled => {
                    tokens.push(*self.sampled.get(&id).ok_or(RuntimeError::NotSampled { id })?);
                }
            }
            let positions = sequence.first_position()..table.token_count();
            places.extend(positions.map(|position| Place { table, position }));
        }
        Ok((tokens, places))
    }

    /// Writes the spans' rows, and gives the end of what each row may see.
    fn apply_spans(&self, step: &Step, embedded: &mut [f32]) -> Result<Vec<usize>> {
        let (mut ends, width) = (Vec::new(), self.limits.hidden_size);
        for sequence in step.sequences {
            let (first_row, first) = (ends.len(), sequence.first_position());
            ends.extend(first + 1..=sequence.table.token_count());
            for span in sequence.spans {
                let positions = span.positions();
                let row = first_row + positions.start - first;
                let values = match span.content::<Image>() {
                    Some(image) => &self.model.encode_image(image)?,
                    None => span.values().unwrap_or_default(),
                };
                embedded[row * width..][..values.len()].copy_from_slice(values);
                if span.is_two_way() {
                    ends[row..][..positions.len()].fill(positions.end);
                }
            }
        }
        Ok(ends)
    }

    fn sample(&self, step: &Step, logits: &[f32]) -> StepOutput {
        let mut output = StepOutput::default();
        for (sequence, logits) in step.sequences.iter().zip(logits.chunks(self.limits.vocabulary)) {
            let logits = &logits[..self.limits.sampled_vocabulary];
            let adjusted = self.adjust(sequence, logits);
            let token = choose_token(&adjusted, sequence.sampling, sequence.table.token_count());
            output.tokens.push(token);
            output.log_probabilities.push(
                sequence
                    .log_probabilities
                    .and_then(|count| log_probabilities(logits, token, count)),
            );
            output.candidates.push(match sequence.sampling {
                SamplingLogits::TopK { k } => best_candidates(&adjusted, k),
                _ => Vec::new(),
            });
        }
        output
    }

    /// The logits after the sequence's penalties and mask.
    fn adjust(&self, sequence: &SequenceStep, logits: &[f32]) -> Vec<f32> {
        let (table, mut logits) = (sequence.table, logits.to_vec());
        if sequence.penalties.is_some() || !sequence.biases.is_empty() {
            let token = |position| *self.tokens.get(Place { table, position }).unwrap_or(&NO_TOKEN);
            let tokens: Vec<_> = (0..table.token_count()).map(token).collect();
            let penalties = sequence.penalties.unwrap_or_default();
            adjust_logits(&mut logits, penalties, sequence.biases, &tokens, sequence.prompt_length);
        }
        if let Some(allowed) = sequence.allowed {
            apply_mask(&mut logits, allowed);
        }
        logits
    }
}

impl Executor for ReferenceSession {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn check_span(&self, span: &EmbeddingSpan) -> Result<(), RuntimeError> {
        let hidden_size = self.limits.hidden_size;
        let Some(image) = span.content::<Image>() else { return span.check_values(hidden_size) };
        self.model.tower_for(image).map_err(|error| span.refusal(error))?;
        span.check_elements(image.tokens() * hidden_size, hidden_size)
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        if self.unread.len() == MAX_STEPS_IN_FLIGHT {
            return Err(RuntimeError::TooManySteps.into());
        }
        self.limits.check_step(step)?;
        step.spans().try_for_each(|span| self.check_span(span))?;
        // Entering the thread pool once spares each of the step's many products a hand-over.
        let output = rayon::scope(|_| self.run(step))?;
        let ids = step.sequences.iter().map(|sequence| sequence.id);
        self.sampled = ids.zip(output.tokens.iter().copied()).collect();
        self.unread.push_back(output);
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        Ok(self.unread.pop_front().ok_or(RuntimeError::NothingToRead)?)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.limits.check_page(from)?;
        self.limits.check_page(to)?;
        self.caches.iter_mut().for_each(|cache| cache.copy_page(from, to));
        self.tokens.copy_page(from, to);
        Ok(())
    }
}

impl fmt::Debug for ReferenceSession {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ReferenceSession")
            .field("model", &self.model)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

/// The last row of each sequence.
fn last_rows(step: &Step, values: &[f32], width: usize) -> Vec<f32> {
    let mut rows = values.chunks(width);
    let last = step.sequences.iter().filter_map(|sequence| rows.nth(sequence.rows() - 1));
    last.flatten().copied().collect()
}
