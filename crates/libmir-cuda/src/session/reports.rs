//! Brings a step's hidden states, logits and scores to the host.

use std::ops::Range;

use libmir_runtime::backend::{Limits, LogProbabilities, Positions, Step, StepOutput};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Candidate, MAX_CANDIDATES, RmsNorm, ScoreRow, Scorer, ScorerOperands, StagedBuffer,
};

use super::decoder::Decoder;
use super::parcels::Parcels;
use super::shape::Shape;
use crate::error::Result;
use crate::model::CudaModel;
use crate::plan::sizes::spare_logit_rows;
use crate::sampling;

/// One step's reports on their way.
#[derive(Debug, Default)]
pub(super) struct Reports {
    rows: Parcels<bf16>,
    /// The output's values, as parts of those parcels.
    order: Vec<Part>,
    chosen: Parcels<f32>,
    best: Parcels<Candidate>,
    /// For each of those, its sequence and the length of its lists.
    scored: Vec<(usize, usize)>,
}

/// Some values of a parcel.
#[derive(Clone, Debug, Default)]
struct Part {
    parcel: usize,
    values: Range<usize>,
    /// If they are a sequence's tail, of which only the row that chose its next token is wanted: that sequence,
    /// and the width of a row.
    last_of: Option<(usize, usize)>,
}

impl Reports {
    /// Waits for the copies, and adds them to `output`.
    pub fn collect(&self, output: &mut StepOutput) -> Result<()> {
        output.values.reserve(self.order.iter().map(|part| part.values.len()).sum());
        for Part { parcel, values, last_of } in &self.order {
            let mut values = &self.rows.open(*parcel)?[values.clone()];
            if let Some((sequence, width)) = *last_of {
                values =
                    &values[output.accepted.get(sequence).map_or(0, Vec::len) * width..][..width];
            }
            output.values.extend(values.iter().map(|it| it.to_f32()));
        }
        for (parcel, &(sequence, count)) in self.scored.iter().enumerate() {
            output.scores.resize_with(output.tokens.len(), Vec::new);
            let rows = self
                .chosen
                .open(parcel)?
                .iter()
                .zip(self.best.open(parcel)?.chunks(MAX_CANDIDATES));
            output.scores[sequence].extend(rows.map(|(&chosen, best)| {
                sampling::log_probabilities(chosen, &best[..count])
                    .unwrap_or_else(LogProbabilities::impossible)
            }));
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.order.clear();
        self.chosen.clear();
        self.best.clear();
        self.scored.clear();
    }
}

/// Computes reports from what a step has left in the decoder.
#[derive(Debug)]
pub(super) struct Reporter {
    model: CudaModel,
    stream: Stream,
    limits: Limits,
    norm: RmsNorm,
    scorer: Scorer,
    /// The logits of a whole prompt pass through these few rows.
    logits: DeviceBuffer<bf16>,
    tokens: StagedBuffer<u32>,
    wanted: StagedBuffer<ScoreRow>,
    chosen: DeviceBuffer<f32>,
    best: DeviceBuffer<Candidate>,
}

impl Reporter {
    /// `logits` is free between steps.
    pub fn new(model: &CudaModel, limits: Limits, logits: DeviceBuffer<bf16>) -> Result<Self> {
        let (backend, rows) = (model.backend(), spare_logit_rows(&limits));
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        Ok(Self {
            model: model.clone(),
            stream: stream.clone(),
            limits,
            norm: RmsNorm::compile(compiler)?,
            scorer: Scorer::compile(compiler)?,
            logits,
            tokens: StagedBuffer::new(pool, stream, limits.max_rows)?,
            wanted: StagedBuffer::new(pool, stream, limits.max_rows)?,
            chosen: pool.allocate(stream, rows)?,
            best: pool.allocate(stream, rows * MAX_CANDIDATES)?,
        })
    }

    /// Enqueues all that `step`, which has just been enqueued, asks for.
    pub fn post(
        &mut self,
        decoder: &mut Decoder,
        step: &Step,
        shape: Shape,
        reports: &mut Reports,
    ) -> Result<()> {
        let asked = step.sequences.iter().map(|it| (step.rows_read(it), it.scored.is_some()));
        if asked.into_iter().all(|asked| asked == ([None; 2], false)) {
            return Ok(());
        }
        let Limits { hidden_size, vocabulary, .. } = self.limits;
        let residual = decoder.branches.activations.residual(shape.final_rows, None)?.values;
        let rows_of = final_rows(step, shape);
        // Each of these gives a sequence's rows of a buffer that the step has filled, and one copy takes all.
        let [mut hidden, mut last_logits] = [Vec::new(), Vec::new()];
        let (mut order, mut choices) = (Vec::new(), 0..0);
        for (index, (sequence, rows)) in step.sequences.iter().zip(&rows_of).enumerate() {
            let [wants_hidden, wants_logits] = step.rows_read(sequence);
            choices = choices.end..choices.end + 1 + sequence.draft_count();
            let part = |rows: Range<usize>, width, positions| Part {
                parcel: 0,
                values: rows.start * width..rows.end * width,
                last_of: (positions == Positions::Last).then_some((index, width)),
            };
            if let Some(positions) = wants_hidden {
                let first =
                    if positions == Positions::All { rows.start } else { rows.end - choices.len() };
                hidden.push(order.len());
                order.push(part(first..rows.end, hidden_size, positions));
            }
            if wants_logits == Some(Positions::All) && sequence.input.rows() > 1 {
                for chunk in self.chunks(rows.clone()) {
                    let logits = self.logits_of(decoder, &residual, chunk)?;
                    let parcel = reports.rows.post(&self.stream, &logits)?;
                    order.push(Part { parcel, values: 0..logits.len(), last_of: None });
                }
            } else if let Some(positions) = wants_logits {
                last_logits.push(order.len());
                order.push(part(choices.clone(), vocabulary, positions));
            }
        }
        reports.order = order;
        self.post_parts(&decoder.logits(choices.end)?, &last_logits, reports)?;
        if !hidden.is_empty() {
            let mut normed = decoder.branches.activations.normed(shape.final_rows)?;
            self.norm.execute(
                &self.stream,
                &residual,
                &self.model.weights().final_norm,
                &mut normed,
            )?;
            self.post_parts(&normed, &hidden, reports)?;
        }
        self.post_scores(decoder, step, (&residual, &rows_of), reports)
    }

    /// Enqueues one copy that covers the ascending parts of `values` at some `places` in the order.
    fn post_parts(
        &self,
        values: &DeviceBuffer<bf16>,
        places: &[usize],
        reports: &mut Reports,
    ) -> Result<()> {
        let Some((&first, &last)) = places.first().zip(places.last()) else { return Ok(()) };
        let (start, end) = (reports.order[first].values.start, reports.order[last].values.end);
        let parcel = reports.rows.post(&self.stream, &values.view(start..end)?)?;
        for &place in places {
            let part = &mut reports.order[place];
            (part.parcel, part.values) =
                (parcel, part.values.start - start..part.values.end - start);
        }
        Ok(())
    }

    fn post_scores(
        &mut self,
        decoder: &mut Decoder,
        step: &Step,
        (residual, rows_of): (&DeviceBuffer<bf16>, &[Range<usize>]),
        reports: &mut Reports,
    ) -> Result<()> {
        let vocabulary = self.limits.sampled_vocabulary;
        for (index, (sequence, rows)) in step.sequences.iter().zip(rows_of).enumerate() {
            let Some((tokens, count)) = sequence.scored else { continue };
            let wanted =
                self.wanted.write(&self.stream, &vec![ScoreRow::best(count); tokens.len()])?;
            let tokens = self.tokens.write(&self.stream, tokens)?;
            for chunk in self.chunks(0..tokens.len()) {
                let mut chosen = self.chosen.view(..chunk.len())?;
                let mut best = self.best.view(..chunk.len() * MAX_CANDIDATES)?;
                let mut operands = ScorerOperands {
                    logits: &self.logits_of(
                        decoder,
                        residual,
                        rows.start + chunk.start..rows.start + chunk.end,
                    )?,
                    vocabulary,
                    rows: &wanted.view(chunk.clone())?,
                    tokens: &tokens.view(chunk)?,
                    chosen: &mut chosen,
                    best: &mut best,
                };
                self.scorer.execute(&self.stream, &mut operands)?;
                reports.chosen.post(&self.stream, &chosen)?;
                reports.best.post(&self.stream, &best)?;
                reports.scored.push((index, count.min(vocabulary)));
            }
        }
        Ok(())
    }

    fn chunks(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.chosen.len();
        rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
    }

    fn logits_of(
        &self,
        decoder: &mut Decoder,
        residual: &DeviceBuffer<bf16>,
        rows: Range<usize>,
    ) -> Result<DeviceBuffer<bf16>> {
        let Limits { hidden_size, vocabulary, .. } = self.limits;
        let mut logits = self.logits.view(..rows.len() * vocabulary)?;
        decoder
            .head(&residual.view(rows.start * hidden_size..rows.end * hidden_size)?, &mut logits)?;
        Ok(logits)
    }
}

/// Each sequence's rows among those that left the last layer.
fn final_rows(step: &Step, shape: Shape) -> Vec<Range<usize>> {
    let ranges = step.sequences.iter().scan(0, |end, sequence| {
        let start = *end;
        *end += if shape.final_rows == shape.rows {
            sequence.rows()
        } else {
            1 + sequence.draft_count()
        };
        Some(start..*end)
    });
    ranges.collect()
}
