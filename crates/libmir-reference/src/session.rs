use std::{collections::VecDeque, fmt};

use libmir_models::Image;
use libmir_runtime::{
    Error as RuntimeError, SessionOptions,
    backend::{
        EmbeddingSpan, Executor, Input, LastStep, Limits, LogProbabilities, MAX_STEPS_IN_FLIGHT,
        Positions, SequenceStep, Step, StepOutput,
    },
    kv::KvElement,
};

use crate::{
    attention::KvCache,
    choice::Choice,
    error::{Error, Result},
    logits::log_probabilities,
    model::ReferenceModel,
    pool::{Place, Pool},
};

const MAX_DRAFTS: usize = 15;
/// Rows of logits that are held at a time while a prompt is scored.
const SCORED_ROWS: usize = 64;

/// A model with a KV pool. A step runs when it is enqueued, and its output waits to be read.
///
/// The content of a span is values, or an [`Image`] if the model has a vision tower.
pub struct ReferenceSession {
    model: ReferenceModel,
    limits: Limits,
    pool: Pool,
    caches: Vec<KvCache>,
    last_step: LastStep,
    /// What that step sampled.
    sampled: Vec<u32>,
    unread: VecDeque<StepOutput>,
}

impl ReferenceSession {
    /// Starts a session. Its KV pool takes memory only as tokens are written to it.
    pub fn new(model: &ReferenceModel, options: SessionOptions) -> Result<Self> {
        let plan = model.checkpoint.plan(&options)?;
        // A state could not give back a draft that it had taken in.
        let max_drafts = if plan.limits().groups.has_state() { 0 } else { MAX_DRAFTS };
        let limits = plan.limits().with_max_drafts(max_drafts);
        let caches = plan.places().iter().enumerate().map(|(layer, &place)| {
            let scales = (limits.kv_element == KvElement::Fp8).then(|| model.fp8_scales(layer));
            Ok(KvCache { place, scales: scales.transpose()?.flatten() })
        });
        Ok(Self {
            model: model.clone(),
            limits,
            pool: Pool::new(limits),
            caches: caches.collect::<Result<_>>()?,
            last_step: LastStep::new(),
            sampled: Vec::new(),
            unread: VecDeque::new(),
        })
    }

    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let (tokens, places) = self.gather(step)?;
        let mut embedded = self.model.embed(&tokens)?;
        let mut own_tokens: Vec<_> = tokens.iter().copied().map(Some).collect();
        self.apply_spans(step, &mut embedded, &mut own_tokens)?;
        step.copies.iter().for_each(|&copy| self.pool.copy(copy));
        places.iter().zip(&tokens).for_each(|(&place, &token)| self.pool.set_id(place, token));
        let hidden =
            self.model.forward((embedded, &own_tokens), &places, (&self.caches, &mut self.pool))?;
        self.conclude(step, &hidden)
    }

    /// The step's new tokens and their places, sequence after sequence.
    fn gather<'a>(&self, step: &Step<'a>) -> Result<(Vec<u32>, Vec<Place<'a>>)> {
        let (mut tokens, mut places) = (Vec::new(), Vec::new());
        for sequence @ &SequenceStep { id, table, .. } in step.sequences {
            let first = sequence.first_position();
            match sequence.input {
                Input::Tokens(new) => tokens.extend(new),
                Input::Sampled => tokens.push(self.sampled[self.last_step.sampled(id, first)?]),
            }
            tokens.extend(sequence.drafts);
            let rows = (first..).zip(sequence.coordinates()).zip(sequence.ends());
            places.extend(rows.map(|((position, coordinates), end)| Place {
                table,
                position,
                coordinates,
                end,
            }));
        }
        Ok((tokens, places))
    }

    /// Writes the spans' rows, and takes their tokens away.
    fn apply_spans(
        &self,
        step: &Step,
        embedded: &mut [f32],
        tokens: &mut [Option<u32>],
    ) -> Result<()> {
        for (row, span) in step.placed_spans() {
            let values = match span.content::<Image>() {
                Some(image) => &self.model.encode_image(image)?,
                None => span.values().unwrap_or_default(),
            };
            embedded[row * self.limits.hidden_size..][..values.len()].copy_from_slice(values);
            tokens[row..][..span.positions().len()].fill(None);
        }
        Ok(())
    }

    /// Chooses each sequence's tokens, and gathers the rows that it asks for.
    fn conclude(&self, step: &Step, mut hidden: &[f32]) -> Result<StepOutput> {
        let Limits { hidden_size, vocabulary, sampled_vocabulary, .. } = self.limits;
        let rows = step.sequences.iter().map(|it| hidden.split_off(..it.rows() * hidden_size));
        let hidden: Vec<_> = rows.flatten().collect();
        // Each of these rows may choose a token. One product serves them all.
        let choosing = step.sequences.iter().zip(&hidden);
        let choosing: Vec<_> =
            choosing.map(|(it, rows)| &rows[(it.input.rows() - 1) * hidden_size..]).collect();
        let logits = self.model.logits(&choosing.concat())?;

        let (mut output, mut logits) = (StepOutput::default(), logits.chunks(vocabulary));
        for ((sequence, hidden), choosing) in step.sequences.iter().zip(hidden).zip(choosing) {
            let logits: Vec<_> = logits.by_ref().take(1 + sequence.drafts.len()).collect();
            let sampled = logits.iter().map(|row| &row[..sampled_vocabulary]);
            let choice =
                Choice::new(sequence, sampled, |length| self.pool.ids(sequence.table, length));
            let (last, [read_hidden, read_logits]) =
                (choice.accepted.len(), step.rows_read(sequence));
            match read_hidden {
                Some(Positions::Last) => {
                    output.values.extend(&choosing[last * hidden_size..][..hidden_size])
                }
                Some(Positions::All) => output.values.extend(hidden),
                None => {}
            }
            match read_logits {
                Some(Positions::Last) => output.values.extend(logits[last]),
                Some(Positions::All) => output.values.extend(self.model.logits(hidden)?),
                None => {}
            }
            output.scores.push(self.score(sequence, hidden)?);
            output.accepted.push(choice.accepted);
            output.tokens.push(choice.token);
            output.log_probabilities.push(choice.log_probabilities);
            output.candidates.push(choice.candidates);
        }
        Ok(output)
    }

    fn score(&self, sequence: &SequenceStep, hidden: &[f32]) -> Result<Vec<LogProbabilities>> {
        let Limits { hidden_size, vocabulary, sampled_vocabulary, .. } = self.limits;
        let ((tokens, best), mut scores) = (sequence.scored.unwrap_or_default(), Vec::new());
        for (tokens, hidden) in
            tokens.chunks(SCORED_ROWS).zip(hidden.chunks(SCORED_ROWS * hidden_size))
        {
            let logits = self.model.logits(&hidden[..tokens.len() * hidden_size])?;
            scores.extend(logits.chunks(vocabulary).zip(tokens).map(|(row, &token)| {
                log_probabilities(&row[..sampled_vocabulary], token, best)
                    .unwrap_or_else(LogProbabilities::impossible)
            }));
        }
        Ok(scores)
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
        self.last_step.record(step.sequences, |index| output.accepted[index].len());
        self.sampled.clone_from(&output.tokens);
        self.unread.push_back(output);
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        Ok(self.unread.pop_front().ok_or(RuntimeError::NothingToRead)?)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.limits.page_copies(from, to)?.for_each(|copy| self.pool.copy(copy));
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
