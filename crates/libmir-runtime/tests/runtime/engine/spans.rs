use libmir_runtime::backend::EmbeddingSpan;
use libmir_runtime::{Error, Prompt};

use super::toy::span;
use super::{answer, engine, up_to};

fn prompt(length: usize, spans: impl IntoIterator<Item = EmbeddingSpan>) -> Prompt {
    spans.into_iter().fold(Prompt::from(vec![0; length]), Prompt::with_span)
}

#[test]
fn a_chunk_ends_before_a_span_that_it_cannot_hold() {
    let mut engine = engine(16, 2, 8);
    answer(&mut engine, prompt(20, [span(3..10, 0), span(10..18, 1)]), up_to(1));
    assert_eq!(engine.executor().steps, [[3], [7], [8], [2]]);
}

#[test]
fn the_cache_is_hit_past_the_same_picture_alone_and_never_inside_one() {
    let mut engine = engine(64, 2, 32);
    let mut cached =
        |length, span| answer(&mut engine, prompt(length, [span]), up_to(1)).usage.cached_tokens;
    assert_eq!(cached(21, span(5..14, 0)), 0);
    assert_eq!(cached(21, span(5..14, 0)), 20);
    assert_eq!(cached(21, span(5..14, 1)), 4);
    assert_eq!(cached(21, span(5..14, 0).with_two_way(true)), 4);
    assert_eq!(cached(15, span(5..14, 0)), 4);
}

#[test]
fn a_bad_span_is_refused_at_submission() {
    let mut engine = engine(16, 2, 8);
    let mut refusal = |spans: Vec<_>| engine.submit(prompt(12, spans), up_to(1)).unwrap_err();
    assert_eq!(refusal(vec![span(1..10, 0)]), Error::SpanTooLong { rows: 9, max_rows: 8 });
    for (spans, cause) in [
        (vec![span(8..13, 0)], "within tokens 0..12"),
        (vec![span(2..2, 0)], "within tokens 0..12"),
        (vec![span(2..5, 0), span(4..6, 0)], "within tokens 5..12"),
        (vec![EmbeddingSpan::from_values(0..2, vec![0.0; 3])], "3 values, not 2 rows of 2"),
        (vec![EmbeddingSpan::from_content(0..2, 7u8, &[])], "takes no u8"),
    ] {
        let error = refusal(spans).to_string();
        assert!(error.contains(cause), "{error}");
    }
}
