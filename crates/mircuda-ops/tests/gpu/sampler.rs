use mircuda_ops::{Candidate, MAX_CANDIDATES, NO_TOKEN, Sampler, SamplerOperands, SamplerRow};

use crate::support::{Gpu, gpus, random};

/// Odd, so that most rows start at an unaligned address.
const VOCABULARY: usize = 40_001;

/// Samples rows of logits, of which the first `vocabulary` are tokens.
fn sample(
    gpu: &Gpu,
    logits: &[f32],
    vocabulary: usize,
    rows: &[SamplerRow],
) -> (Vec<u32>, Vec<Candidate>) {
    let mut tokens = gpu.upload(&vec![123_456; rows.len()]);
    let mut candidates = gpu.pool.allocate(&gpu.stream, rows.len() * MAX_CANDIDATES).unwrap();
    let mut operands = SamplerOperands {
        logits: &gpu.input(logits),
        vocabulary,
        rows: &gpu.upload(rows),
        tokens: &mut tokens,
        candidates: Some(&mut candidates),
    };
    let mut sampler = Sampler::prepare(&gpu.compiler, &gpu.pool, &gpu.stream).unwrap();
    sampler.execute(&gpu.stream, &mut operands).unwrap();
    (gpu.stream.read(&tokens).unwrap(), gpu.stream.read(&candidates).unwrap())
}

fn sample_alike(gpu: &Gpu, logits: &[f32], rows: &[SamplerRow]) -> Vec<u32> {
    sample(gpu, &logits.repeat(rows.len()), logits.len(), rows).0
}

pub fn best_first(logits: &[f32]) -> Vec<u32> {
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
    tokens
}

/// The tokens that are kept, best first, each with its share of `[0, 1)`.
fn shares(
    logits: &[f32],
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
) -> Vec<(u32, f64, f64)> {
    let mut tokens = best_first(logits);
    tokens.truncate(if top_k == 0 { logits.len() } else { top_k });
    let best = logits[tokens[0] as usize];
    tokens.retain(|&token| ((logits[token as usize] - best) / temperature).exp() >= min_p);
    let mut sum = 0.0;
    let mut kept: Vec<_> = (tokens.iter())
        .map(|&token| {
            let start = sum;
            sum += f64::from((logits[token as usize] - best) / temperature).exp();
            (token, start, sum)
        })
        .collect();
    kept.retain(|&(_, start, _)| start < f64::from(top_p) * sum);
    let total = kept.last().unwrap().2;
    kept.into_iter().map(|(token, start, end)| (token, start / total, end / total)).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn each_draw_picks_the_token_whose_share_holds_it() {
    let logits = random(1, VOCABULARY, 4.0);
    let draws: Vec<f32> =
        (0..12).map(|index| index as f32 / 12.0).chain([1.0 - f32::EPSILON / 2.0]).collect();
    for gpu in gpus() {
        for (temperature, top_k, top_p, min_p) in [
            (1.0, 0, 1.0, 0.0),
            (0.3, 0, 0.9, 0.0),
            (5.0, 500, 1.0, 0.0),
            (0.7, 50, 0.5, 0.0),
            (2.0, 50_000, 0.99, 0.0),
            (1.0, 0, 1.0, 0.3),
            (2.0, 9000, 0.6, 0.5),
            (1.0, 0, 1.0, 1.0),
        ] {
            let shares = shares(&logits, temperature, top_k, top_p, min_p);
            let rows: Vec<_> = draws
                .iter()
                .map(|&draw| SamplerRow::draw(temperature, top_k, top_p, draw).with_min_p(min_p))
                .collect();
            for (token, &draw) in sample_alike(&gpu, &logits, &rows).into_iter().zip(&draws) {
                let &(_, start, end) =
                    shares.iter().find(|share| share.0 == token).expect("a kept token");
                // The device sums in f32.
                assert!(
                    (start - 2e-6..end + 2e-6).contains(&f64::from(draw)),
                    "{draw} is outside {start}..{end}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ties_and_extreme_settings_give_the_first_best_token() {
    let mut logits = random(2, VOCABULARY, 1.0);
    (logits[39_000], logits[777], logits[20_000]) = (9.0, 9.0, 9.0);
    let rows = [
        SamplerRow::greedy(),
        SamplerRow::candidates(1),
        SamplerRow::draw(1.0, 1, 1.0, 0.99),
        SamplerRow::draw(1.0, 0, 0.0, 0.99),
        SamplerRow::draw(1.0, 0, 1e-9, 0.99),
        SamplerRow::draw(1e-30, 0, 1.0, 0.3),
        SamplerRow::draw(0.0, 0, 1.0, 0.99),
    ];
    for gpu in gpus() {
        assert_eq!(sample_alike(&gpu, &logits, &rows), [777; 7]);
        assert_eq!(sample_alike(&gpu, &[-1.0, -0.0, 0.0], &rows), [1; 7]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn masked_tokens_and_padding_never_appear() {
    let mut logits = vec![f32::NEG_INFINITY; 3000];
    (logits[5], logits[2000]) = (-300.0, -304.0);
    logits.extend([50.0, f32::NAN]);
    let rows = [0.0, 0.4, 0.6, 0.999_999_9].map(|draw| SamplerRow::draw(1e6, 100, 1.0, draw));
    for gpu in gpus() {
        assert_eq!(sample(&gpu, &logits.repeat(4), 3000, &rows).0, [5, 5, 2000, 2000]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_invalid_row_has_no_token_and_its_neighbours_go_on() {
    let valid = random(3, 999, 1.0);
    let with_nan = [&valid[..998], &[f32::NAN]].concat();
    let logits = [valid.clone(), with_nan, vec![f32::NEG_INFINITY; 999], valid.clone()].concat();
    let best = best_first(&valid)[0];
    for gpu in gpus() {
        for row in
            [SamplerRow::greedy(), SamplerRow::draw(1.0, 0, 1.0, 0.0), SamplerRow::candidates(5)]
        {
            assert_eq!(sample(&gpu, &logits, 999, &[row; 4]).0, [best, NO_TOKEN, NO_TOKEN, best]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn candidates_are_the_best_tokens_in_order() {
    for gpu in gpus() {
        for (vocabulary, count) in [(VOCABULARY, 256), (VOCABULARY, 7), (100, 256)] {
            let logits = random(4, vocabulary, 2.0);
            let (tokens, listed) =
                sample(&gpu, &logits, vocabulary, &[SamplerRow::candidates(count)]);
            let best = best_first(&logits).into_iter().take(count);
            let expected: Vec<_> =
                best.map(|token| Candidate { token, logit: logits[token as usize] }).collect();
            assert_eq!(listed[..expected.len()], expected);
            assert_eq!(tokens, [expected[0].token]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_gives_the_same_token_however_many_blocks_share_it() {
    let logits = random(5, VOCABULARY, 3.0);
    let mut with_nan = logits.clone();
    with_nan[VOCABULARY - 1] = f32::NAN;
    let mut last_alone = vec![f32::NEG_INFINITY; VOCABULARY];
    last_alone[VOCABULARY - 1] = -5.0;
    let cases = [with_nan, logits.clone(), vec![f32::NEG_INFINITY; VOCABULARY], last_alone, logits];
    let (greedy, drawn) = (SamplerRow::greedy(), SamplerRow::draw(1.0, 0, 0.9, 0.6));
    let settings = [greedy, greedy, drawn, drawn, drawn];
    for gpu in gpus() {
        let alone = sample_alike(&gpu, &cases[4], &[drawn])[0];
        let expected = [NO_TOKEN, best_first(&cases[1])[0], NO_TOKEN, VOCABULARY as u32 - 1, alone];
        // One sampler serves all sizes, so each launch must leave its scratch clean.
        let mut sampler = Sampler::prepare(&gpu.compiler, &gpu.pool, &gpu.stream).unwrap();
        for copies in [1, 8, 13, 30, 1] {
            let mut tokens = gpu.upload(&vec![123_456; copies * cases.len()]);
            let mut operands = SamplerOperands {
                logits: &gpu.input(&cases.concat().repeat(copies)),
                vocabulary: VOCABULARY,
                rows: &gpu.upload(&settings.repeat(copies)),
                tokens: &mut tokens,
                candidates: None,
            };
            sampler.execute(&gpu.stream, &mut operands).unwrap();
            assert_eq!(gpu.stream.read(&tokens).unwrap(), expected.repeat(copies));
        }
    }
}
