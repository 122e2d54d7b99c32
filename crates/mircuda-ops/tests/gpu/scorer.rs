use mircuda_ops::{Candidate, MAX_CANDIDATES, NO_TOKEN, ScoreRow, Scorer, ScorerOperands};

use crate::sampler::best_first;
use crate::support::{Gpu, gpus, random};

const UNTOUCHED: Candidate = Candidate { token: 123_456, logit: 7.0 };

/// Each row's chosen log-probability, and the part of its list that was written.
fn score(
    gpu: &Gpu,
    logits: &[f32],
    vocabulary: usize,
    rows: &[(ScoreRow, u32)],
) -> Vec<(f32, Vec<Candidate>)> {
    let (rows, tokens): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
    let mut chosen = gpu.guarded::<f32>(&vec![UNTOUCHED.logit; rows.len()]);
    let mut best = gpu.upload(&vec![UNTOUCHED; rows.len() * MAX_CANDIDATES]);
    let mut operands = ScorerOperands {
        logits: &gpu.input(logits),
        vocabulary,
        rows: &gpu.upload(&rows),
        tokens: &gpu.upload(&tokens),
        chosen: &mut chosen.buffer,
        best: &mut best,
    };
    Scorer::compile(&gpu.compiler).unwrap().execute(&gpu.stream, &mut operands).unwrap();
    let best = gpu.stream.read(&best).unwrap();
    let written = |list: &[Candidate]| list.iter().copied().filter(|&it| it != UNTOUCHED).collect();
    gpu.read(&chosen).into_iter().zip(best.chunks(MAX_CANDIDATES).map(written)).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn log_probabilities_match_the_host_and_are_the_same_in_every_row() {
    for (vocabulary, deviation) in [(40_001, 4.0), (40_001, 0.01), (100, 30.0)] {
        let logits = random(1, vocabulary, deviation);
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        let is_close = |token: u32, actual: f32| {
            (f64::from(logits[token as usize]) - total.ln() - f64::from(actual)).abs() < 2e-5
        };
        let counts = [0, 1, 20, 256, 1000];
        let padded = [&logits[..], &[50.0, f32::NAN]].concat().repeat(counts.len());
        for gpu in gpus() {
            let rows = counts.map(|count| (ScoreRow::best(count), 77));
            let scores = score(&gpu, &padded, vocabulary, &rows);
            for ((chosen, best), count) in scores.iter().zip(counts) {
                assert!(is_close(77, *chosen) && *chosen == scores[0].0, "{chosen}");
                let expected = best_first(&logits).into_iter().take(count.min(MAX_CANDIDATES));
                assert!(best.iter().map(|entry| entry.token).eq(expected));
                assert!(best.iter().all(|entry| is_close(entry.token, entry.logit)));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn skipped_and_invalid_rows_list_nothing() {
    let (infinity, valid, best) = (f32::INFINITY, [0.0, 1.0, 2.0], ScoreRow::best(1));
    let logits =
        [valid, [0.0, f32::NAN, 1.0], [-infinity; 3], valid, valid, [0.0, infinity, -infinity]];
    let rows = [(ScoreRow::SKIP, 0), (best, 0), (best, 0), (best, NO_TOKEN), (best, 3), (best, 0)];
    for gpu in gpus() {
        let scores = score(&gpu, &logits.concat(), 3, &rows);
        assert_eq!(scores[0], (UNTOUCHED.logit, vec![]));
        assert!(scores[1..5].iter().all(|(chosen, best)| chosen.is_nan() && best.is_empty()));
        assert_eq!(scores[5], (-infinity, vec![Candidate { token: 1, logit: 0.0 }]));
    }
}
