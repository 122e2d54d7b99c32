//! Runs one step.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Instant;

use libmir_models::Image;
use libmir_runtime::Lookup;
use libmir_runtime::backend::{Draft, Input, SequenceStep, Step, StepOutput};
use libmir_runtime::kv::BlockTable;

use super::state::ReferenceSession;
use crate::{error::Result, math, pool::Place};

/// What a sequence's part in a step leaves to the session.
struct Resolved<'a> {
    /// It counts no draft that the last step rejected.
    table: Cow<'a, BlockTable>,
    input: Cow<'a, [u32]>,
}

impl Resolved<'_> {
    fn apply<'a>(&'a self, mut sequence: SequenceStep<'a>) -> SequenceStep<'a> {
        (sequence.table, sequence.input) = (&self.table, Input::Tokens(&self.input));
        sequence
    }
}

impl ReferenceSession {
    /// What [`draft`](libmir_runtime::backend::Executor::draft) gives, with the drafter's logits.
    pub fn draft_with_logits(&mut self, sequences: &[SequenceStep]) -> Result<Vec<Vec<Draft>>> {
        self.limits.check_step(&Step::new(sequences))?;
        let resolved = self.resolve(sequences)?;
        resolved.iter().zip(sequences).map(|(it, &sequence)| self.guess(it, sequence)).collect()
    }

    /// Runs a checked step, and notes it as the last.
    pub(super) fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let (started, resolved) = (Instant::now(), self.resolve(step.sequences)?);
        step.copies.iter().for_each(|&copy| self.pool.copy(copy));
        let mut drafts = Vec::new();
        for (resolved, &sequence) in resolved.iter().zip(step.sequences) {
            let own = self.guess(resolved, sequence)?.into_iter().map(|draft| draft.token);
            drafts.push(Vec::from_iter(own.chain(sequence.drafts.iter().copied())));
        }
        let sequences =
            (resolved.iter().zip(step.sequences).zip(&drafts)).map(|((it, &sequence), drafts)| {
                it.apply(sequence).with_own_drafts(0).with_drafts(drafts)
            });
        let sequences: Vec<_> = sequences.collect();
        let tokens =
            resolved.iter().zip(&drafts).map(|(it, drafts)| [&it.input, &drafts[..]].concat());

        let step = Step::new(&sequences).with_readback(step.readback);
        let mut output = self.verify(&step, &Vec::from_iter(tokens).concat())?;
        self.last_step.record(&sequences);
        self.last_step.settle(self.last_step.number(), |index| output.accepted[index].len());
        self.sampled.clone_from(&output.tokens);
        output.duration = Some(started.elapsed());
        Ok(output)
    }

    /// Refuses what running a checked step would, before that changes anything.
    pub(super) fn check_continuations(&self, sequences: &[SequenceStep]) -> Result<()> {
        self.resolve(sequences).map(drop)
    }

    fn resolve<'a>(&self, sequences: &[SequenceStep<'a>]) -> Result<Vec<Resolved<'a>>> {
        let resolve = |sequence: &SequenceStep<'a>| {
            let (mut table, continuation) =
                (Cow::Borrowed(sequence.table), self.last_step.continuation(sequence)?);
            let overcount = continuation.map_or(0, |it| it.slack);
            let first = sequence.first_position() - overcount;
            if overcount > 0 {
                table.to_mut().set_token_count(first + sequence.rows());
                self.limits.check_table(&table, first)?;
            }
            let input = match sequence.input {
                Input::Tokens(tokens) => tokens.into(),
                Input::Sampled => continuation.iter().map(|it| self.sampled[it.index]).collect(),
            };
            Ok(Resolved { table, input })
        };
        sequences.iter().map(resolve).collect()
    }

    fn guess(&mut self, resolved: &Resolved, sequence: SequenceStep) -> Result<Vec<Draft>> {
        let (sequence, token) = (resolved.apply(sequence), resolved.input[0]);
        match &self.drafter {
            _ if sequence.own_drafts == 0 => Ok(Vec::new()),
            Some(drafter) => drafter.guess(token, &Place::all(0, &sequence), &mut self.pool),
            None => {
                let mut tokens = self.pool.ids(sequence.table, sequence.first_position());
                tokens.push(token);
                let guesses = Lookup::fill(&tokens, sequence.own_drafts).into_iter();
                let is_token = |&token: &u32| (token as usize) < self.limits.vocabulary;
                let tokens = guesses.map(|it| Some(it).filter(is_token).unwrap_or(0));
                Ok(tokens.map(|token| Draft { token, logits: Vec::new() }).collect())
            }
        }
    }

    /// Runs all of a step's `tokens`, and keeps in states and in the drafter only those that stand.
    fn verify(&mut self, step: &Step, tokens: &[u32]) -> Result<StepOutput> {
        let sequences = step.sequences.iter().enumerate();
        let places: Vec<_> = sequences.flat_map(|(index, it)| Place::all(index, it)).collect();
        let mut embedded = self.model.embed(tokens)?;
        let mut own_tokens: Vec<_> = tokens.iter().copied().map(Some).collect();
        self.apply_spans(step, &mut embedded, &mut own_tokens)?;
        places.iter().zip(tokens).for_each(|(&place, &token)| self.pool.set_id(place, token));

        let (taps, mut streams) =
            (self.drafter.as_ref().map_or(&[][..], |it| it.taps()), HashMap::new());
        let observe = |layers, stream: &[f32]| {
            streams.extend(taps.contains(&layers).then(|| (layers, stream.to_vec())));
        };
        let memory = (&self.caches[..], &mut self.pool);
        let hidden = self.model.adapted_to(step).forward(
            (embedded, &own_tokens),
            &places,
            memory,
            observe,
        )?;
        let output = self.conclude(step, &hidden)?;
        let standing =
            |index: usize| step.sequences[index].input.rows() + output.accepted[index].len();
        self.pool.take_back(|index| step.sequences[index].first_position() + standing(index));

        let Some(drafter) = &self.drafter else { return Ok(output) };
        let streams: Vec<_> = taps.iter().map(|tap| streams[tap].clone()).collect();
        let tapped =
            if taps.is_empty() { hidden } else { math::side_by_side(&streams, tokens.len()) };
        let (width, mut first) = (tapped.len() / tokens.len(), 0);
        for (index, sequence) in step.sequences.iter().enumerate() {
            let rows = first..first + standing(index);
            let tapped = &tapped[rows.start * width..rows.end * width];
            drafter.learn(&tokens[rows.clone()], tapped, &places[rows], &mut self.pool)?;
            first += sequence.rows();
        }
        Ok(output)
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
}
