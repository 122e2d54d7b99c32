use mircuda::bf16;
use mircuda_ops::{
    Adjuster, AdjusterOperands, AdjustmentRow, Batch, BatchSequence, MAX_BIASES, NO_TOKEN, Result,
    TokenBias,
};

use crate::support::{Gpu, Guarded, assert_refused, gpus, random, rounded};

const VOCABULARY: usize = 40_001;
const STRIDE: usize = VOCABULARY + 2;
const MASK_WORDS: usize = VOCABULARY.div_ceil(32);
const PAGE_SIZE: usize = 4;
const PAGES: usize = 800;

#[derive(Clone, Copy)]
struct Row {
    length: usize,
    prompt_length: usize,
    /// Repetition, presence and frequency.
    penalties: [f32; 3],
    mask: Option<u32>,
}

/// Sequences that are all prefixes of one history, whose pages lie in descending order.
struct Case {
    history: Vec<u32>,
    pages: Vec<u32>,
    masks: Vec<u32>,
    /// Every row takes them all.
    biases: Vec<TokenBias>,
}

impl Case {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        // Few enough distinct tokens that most repeat.
        let mut history: Vec<_> = (0..PAGES * PAGE_SIZE).map(|_| rng.u32(0..=800) * 50).collect();
        history[..4].copy_from_slice(&[8191, 8192, NO_TOKEN, VOCABULARY as u32]);
        let masks = (0..2 * MASK_WORDS).map(|_| rng.u32(..)).collect();
        Self { history, pages: (0..PAGES as u32).rev().collect(), masks, biases: Vec::new() }
    }

    fn run(&self, gpu: &Gpu, logits: &[f32], rows: &[Row]) -> Result<Guarded<bf16>> {
        let mut batch = Batch::new(&gpu.pool, &gpu.stream, PAGE_SIZE, rows.len(), PAGES, 0)?;
        let sequence = |row: &Row| BatchSequence {
            rows: row.length.min(1),
            length: row.length,
            pages: &self.pages,
        };
        batch.upload(&gpu.stream, &rows.iter().map(sequence).collect::<Vec<_>>(), &[])?;
        let settings = rows.iter().map(|row| {
            let [repetition, presence, frequency] = row.penalties;
            let setting = AdjustmentRow::NEUTRAL.with_biases(0..self.biases.len()).unwrap();
            let setting = setting.with_repetition(repetition);
            let setting = setting.with_occurrences(presence, frequency, row.prompt_length);
            row.mask.map_or(setting, |index| setting.with_mask(index))
        });
        let token_ids: Vec<_> = self.history.chunks(PAGE_SIZE).rev().flatten().copied().collect();
        let mut output = gpu.guarded(&vec![1.0; rows.len() * STRIDE]);
        let mut operands = AdjusterOperands {
            logits: &gpu.input(logits),
            vocabulary: VOCABULARY,
            rows: &gpu.upload(&settings.collect::<Vec<_>>()),
            batch: &batch,
            token_ids: &gpu.upload(&token_ids),
            masks: Some(&gpu.upload(&self.masks)),
            biases: Some(&gpu.upload(&self.biases)),
            prefixes: Some(&gpu.upload(&self.history)),
            output: &mut output.buffer,
        };
        Adjuster::compile(&gpu.compiler)?.execute(&gpu.stream, &mut operands)?;
        Ok(output)
    }

    fn expected(&self, logits: &[f32], row: Row) -> Vec<f32> {
        let [repetition, presence, frequency] = row.penalties;
        let mut counts = vec![None; VOCABULARY];
        for (position, &token) in self.history[..row.length].iter().enumerate() {
            if let Some(count) = counts.get_mut(token as usize) {
                *count.get_or_insert(0.0) += f32::from(position >= row.prompt_length);
            }
        }
        let adjusted = logits.iter().zip(counts).enumerate().map(|(token, (&logit, count))| {
            let word = |mask| self.masks.get(mask as usize * MASK_WORDS + token / 32).unwrap_or(&0);
            let repeated = if logit > 0.0 { logit / repetition } else { logit * repetition };
            match count {
                _ if row.mask.is_some_and(|mask| word(mask) >> (token % 32) & 1 == 0) => {
                    f32::NEG_INFINITY
                }
                None => logit,
                Some(0.0) => rounded(repeated),
                Some(count) => rounded(repeated - (presence + frequency * count)),
            }
        });
        adjusted.chain([1.0; STRIDE - VOCABULARY]).collect()
    }
}

const PLAIN: Row = Row { length: 13, prompt_length: 0, penalties: [1.0, 0.0, 0.0], mask: None };

#[test]
#[ignore = "needs a GPU"]
fn penalties_and_masks_match_the_host_exactly() {
    let rows = [
        PLAIN,
        Row { penalties: [1.3, 0.0, 0.0], ..PLAIN },
        Row { length: 3199, prompt_length: 1001, penalties: [0.7, 0.4, 0.3], mask: Some(1) },
        Row { length: 2050, prompt_length: 7, penalties: [1.0, -0.5, 0.0], mask: None },
        Row { prompt_length: usize::MAX, penalties: [2.0, 9.0, 9.0], ..PLAIN },
        Row { mask: Some(0), ..PLAIN },
        Row { mask: Some(2), ..PLAIN },
        Row { length: 0, penalties: [2.0, 1.0, 1.0], ..PLAIN },
    ];
    let (case, logits) = (Case::new(), random(2, rows.len() * STRIDE, 4.0));
    for gpu in gpus() {
        let output = gpu.read(&case.run(&gpu, &logits, &rows).unwrap());
        for (index, (actual, logits)) in
            output.chunks(STRIDE).zip(logits.chunks(STRIDE)).enumerate()
        {
            assert!(actual == case.expected(logits, rows[index]), "row {index}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_mask_keeps_nan_and_bad_operands_are_refused() {
    let (mut case, mut logits) = (Case::new(), random(3, STRIDE, 1.0));
    logits[9000] = f32::NAN;
    case.pages[1] = 4321;
    for gpu in gpus() {
        let output = case.run(&gpu, &logits, &[Row { mask: Some(u32::MAX), ..PLAIN }]).unwrap();
        assert!(gpu.read(&output)[9000].is_nan());

        case.run(&gpu, &logits, &[Row { penalties: [2.0; 3], ..PLAIN }]).unwrap();
        assert_refused(gpu.stream.synchronize(), "page 4321");
        assert_refused(case.run(&gpu, &logits[..100], &[PLAIN]), "the vocabulary is 40001");
        assert_refused(case.run(&gpu, &logits[1..], &[PLAIN]), "`output` has 40003 elements");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn biases_reach_every_part_of_the_vocabulary_and_come_before_the_penalties() {
    let (mut case, logits) = (Case::new(), random(4, STRIDE, 4.0));
    let (mut biased, row) = (logits.clone(), Row { penalties: [2.0, 0.0, 0.0], ..PLAIN });
    for token in (0..VOCABULARY).step_by(50).chain([8191, 8192]) {
        // The row ends in the first of these runs, and not in the second.
        let (applies, value) = (token % 3 > 0, (token % 7) as f32 - 3.0);
        let run = if applies { 10..PLAIN.length } else { 9..PLAIN.length - 1 };
        case.biases.push(TokenBias::new(token as u32, value).with_prefix(run));
        biased[token] += if applies { value } else { 0.0 };
    }
    case.biases.resize(MAX_BIASES, TokenBias::new(VOCABULARY as u32, 9.0));
    let expected = case.expected(&biased, row).into_iter().map(rounded).collect::<Vec<_>>();
    for gpu in gpus() {
        assert!(gpu.read(&case.run(&gpu, &logits, &[row]).unwrap()) == expected);
    }
}
