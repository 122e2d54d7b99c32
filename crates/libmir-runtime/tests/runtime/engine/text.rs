use libmir_runtime::{Answer, CallbackError, Delta, Event, FinishReason, Result, TextDecoder};
use proptest::prelude::*;

use super::{engine, up_to};

/// Gives its pieces in turn, whatever the tokens are, and the last one when it finishes.
struct Script(std::vec::IntoIter<String>);

impl TextDecoder for Script {
    fn push(&mut self, _: u32) -> Result<String, CallbackError> {
        Ok(self.0.next().ok_or("the script is over")?)
    }

    fn finish(mut self: Box<Self>) -> Result<String, CallbackError> {
        Ok(self.0.next_back().unwrap_or_default())
    }
}

/// The text of each event, and the outcome.
fn stream(
    pieces: &[impl ToString],
    max_tokens: usize,
    stops: &[impl ToString],
) -> (Vec<String>, Result<FinishReason>) {
    let script = Script(pieces.iter().map(ToString::to_string).collect::<Vec<_>>().into_iter());
    let stops = stops.iter().map(ToString::to_string);
    let mut engine = engine(10, 1, 4);
    engine.submit([1], up_to(max_tokens).with_decoder(script).with_stop_strings(stops)).unwrap();
    let mut texts = Vec::new();
    loop {
        for event in engine.step().unwrap() {
            match event {
                Event::Token { text, .. } => texts.push(text),
                Event::Finished { text, outcome, .. } => {
                    texts.push(text);
                    return (texts, outcome);
                }
                _ => unreachable!(),
            }
        }
    }
}

#[test]
fn the_start_of_a_stop_string_is_held_back_until_it_is_decided() {
    let (texts, outcome) = stream(&["a<", "é", "b<", "é", ">c", "d"], 6, &["x", "<é>"]);
    assert_eq!(texts, ["a", "", "<éb", "", "", ""]);
    assert_eq!(outcome, Ok(FinishReason::StopString(1)));

    let (texts, outcome) = stream(&["a<", "é"], 1, &["<é>"]);
    assert_eq!(texts, ["a", "<é"]);
    assert_eq!(outcome, Ok(FinishReason::Length));
}

#[test]
fn a_decoder_that_fails_ends_its_request() {
    let (texts, outcome) = stream(&["ab"], 5, &["bc"]);
    assert_eq!(texts, ["a", "b"]);
    assert_eq!(outcome.unwrap_err().to_string(), "the text decoder failed: the script is over");
}

/// Gives one delta for each token.
struct Reply(std::vec::IntoIter<Delta>);

impl TextDecoder for Reply {
    fn push(&mut self, token: u32) -> Result<String, CallbackError> {
        Ok(Delta::answer_in(&self.push_deltas(token)?))
    }

    fn finish(self: Box<Self>) -> Result<String, CallbackError> {
        Ok(String::new())
    }

    fn push_deltas(&mut self, _: u32) -> Result<Vec<Delta>, CallbackError> {
        Ok(self.0.next().into_iter().collect())
    }
}

/// Pieces that start with `<` are control tokens, and those that start with `?` reasoning.
fn reply(pieces: &[&str], stop: &str) -> Answer {
    let delta = |piece: &&str| match piece.split_at(1) {
        ("<", _) => Delta::Control(piece.to_string()),
        ("?", thought) => Delta::Reasoning(thought.into()),
        _ => Delta::Answer(piece.to_string()),
    };
    let decoder = Reply(pieces.iter().map(delta).collect::<Vec<_>>().into_iter());
    let mut engine = engine(10, 1, 4);
    let options = up_to(pieces.len()).with_decoder(decoder).with_stop_strings([stop]);
    engine.submit([1], options).unwrap();
    engine.run().unwrap().remove(0)
}

#[test]
fn reasoning_is_kept_apart_and_never_stops_an_answer() {
    let answer = reply(&["?so", "? stop", "yes st", "op", "more"], "stop");
    assert_eq!((&*answer.reasoning, &*answer.text), ("so stop", "yes "));
    assert_eq!(answer.outcome, Ok(FinishReason::StopString(0)));
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let pieces = ["one\n", "<|eot|>", "two", "<|end|>", "three"];
    for (stop, text, tokens) in [
        ("<|eot|>", "one\n", 2),
        ("\n<|eot|>tw", "one", 3),
        ("<|end|>th", "one\ntwo", 5),
        ("oth", "one\ntw", 5),
    ] {
        let answer = reply(&pieces, stop);
        assert_eq!((&*answer.text, answer.tokens.len()), (text, tokens), "{stop}");
        assert_eq!(answer.outcome, Ok(FinishReason::StopString(0)));
    }
    for stop in ["end", "<", ">", "<|eot|>three"] {
        let answer = reply(&pieces, stop);
        assert_eq!((&*answer.text, answer.outcome), ("one\ntwothree", Ok(FinishReason::Length)));
    }
}

proptest! {
    #[test]
    fn the_text_ends_before_the_first_stop_string(
        pieces in prop::collection::vec("[aé]{0,5}", 2..10),
        stop in "[aé]{1,7}",
    ) {
        let (texts, outcome) = stream(&pieces, pieces.len() - 1, &[&stop]);
        let whole = pieces.concat();
        let expected = match whole.split_once(&stop) {
            Some((before, _)) => (before.to_owned(), FinishReason::StopString(0)),
            None => (whole, FinishReason::Length),
        };
        prop_assert_eq!((texts.concat(), outcome?), expected);
    }
}
