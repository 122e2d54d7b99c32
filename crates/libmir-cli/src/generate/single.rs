//! Shows one answer as it arrives, with the model's reasoning kept apart.

use std::time::Instant;

use anyhow::Result;
use libmir::{RequestOverrides, Session};
use libmir_runtime::{Engine, Event, FinishReason};

use super::args::Args;
use super::service::Service;
use crate::screen::Screen;

pub fn run(args: &Args, text: &str, overrides: RequestOverrides) -> Result<()> {
    let started = Instant::now();
    let (service, prompt) = Service::start(args, |encoder| encoder.text(text, overrides))?;
    let (mut engine, prompt_tokens) = (service.engine([&prompt])?, prompt.demand.prompt);
    service.submit(&mut engine, prompt)?;

    let mut screen = Screen::default();
    let mut arrivals = Vec::new();
    let streamed = stream(&mut engine, &mut screen, &mut arrivals);
    let ended = screen.end(streamed.as_ref().ok().copied());
    streamed.and(ended)?;
    service.report(&speed(started, prompt_tokens, &arrivals), engine.statistics());
    Ok(())
}

fn stream(
    engine: &mut Engine<Session>,
    screen: &mut Screen,
    arrivals: &mut Vec<Instant>,
) -> Result<FinishReason> {
    loop {
        let (events, now) = (engine.step()?, Instant::now());
        for event in events {
            event.deltas().iter().try_for_each(|delta| screen.show(delta))?;
            match event {
                Event::Token { .. } => arrivals.push(now),
                Event::Finished { outcome, .. } => return Ok(outcome?),
                _ => {}
            }
        }
    }
}

fn speed(started: Instant, prompt_tokens: usize, arrivals: &[Instant]) -> String {
    let mut report = format!("{prompt_tokens} prompt tokens, {} generated", arrivals.len());
    if let Some(&first) = arrivals.first() {
        report += &format!(", first token {:.2} s after start", (first - started).as_secs_f64());
    }
    // The CPU computes a step ahead, so the final step arrives in no time and is left out.
    if let [first, .., last, end] = Vec::from_iter(arrivals.chunk_by(Instant::eq))[..] {
        let tokens = arrivals.len() - first.len() - end.len();
        let rate = tokens as f64 / (last[0] - first[0]).as_secs_f64();
        report += &format!(", then {rate:.1} tokens/s");
    }
    report
}
