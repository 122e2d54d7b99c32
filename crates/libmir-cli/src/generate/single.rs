//! Shows one answer as it arrives, with the model's reasoning kept apart.

use std::time::Instant;

use anyhow::Result;
use libmir_models::text::Reasoning;
use libmir_runtime::{Engine, Event, FinishReason};

use super::Args;
use super::service::Service;
use crate::session::Session;
use crate::terminal::{aside, note, print};

pub fn run(args: &Args, text: &str) -> Result<()> {
    let started = Instant::now();
    let (service, prompt) = Service::start(args, |encoder| encoder.text(text))?;
    let (mut engine, prompt_tokens) = (service.engine([&prompt])?, prompt.tokens.len());
    let (_, reasoning) = service.submit(&mut engine, prompt)?;

    let mut screen = Screen { reasoning, in_reasoning: false };
    let mut arrivals = Vec::new();
    let streamed = stream(&mut engine, &mut screen, &mut arrivals);
    let ended = screen.show("\n");
    match streamed? {
        FinishReason::Length => note("the answer was cut off by --max-tokens"),
        FinishReason::Context => note("the answer was cut off: the model's context is full"),
        _ => {}
    }
    ended?;
    service.report(&speed(started, prompt_tokens, &arrivals));
    Ok(())
}

fn stream(
    engine: &mut Engine<Session>,
    screen: &mut Screen,
    arrivals: &mut Vec<Instant>,
) -> Result<FinishReason> {
    loop {
        for event in engine.step()? {
            match event {
                Event::Token { text, .. } => {
                    arrivals.push(Instant::now());
                    screen.show(&text)?;
                }
                Event::Finished { text, outcome, .. } => {
                    screen.show(&text)?;
                    return Ok(outcome?);
                }
                _ => {}
            }
        }
    }
}

struct Screen {
    reasoning: Reasoning,
    in_reasoning: bool,
}

impl Screen {
    /// Shows any new reasoning, and then this part of the answer.
    fn show(&mut self, answer: &str) -> Result<()> {
        let reasoning = self.reasoning.take();
        self.in_reasoning |= !reasoning.is_empty();
        aside(reasoning);
        if !answer.is_empty() && std::mem::take(&mut self.in_reasoning) {
            aside("\n");
        }
        print(answer)
    }
}

fn speed(started: Instant, prompt_tokens: usize, arrivals: &[Instant]) -> String {
    let mut report = format!("{prompt_tokens} prompt tokens, {} generated", arrivals.len());
    if let Some(&first) = arrivals.first() {
        report += &format!(", first token {:.2} s after start", (first - started).as_secs_f64());
    }
    if let [first, .., last] = *arrivals {
        let rate = (arrivals.len() - 1) as f64 / (last - first).as_secs_f64();
        report += &format!(", then {rate:.1} tokens/s");
    }
    report
}
