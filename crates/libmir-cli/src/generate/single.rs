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
            event.deltas().iter().try_for_each(|delta| screen.show(delta))?;
            match event {
                Event::Token { .. } => arrivals.push(Instant::now()),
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
    // The CPU computes a step ahead, so the final token arrives in no time and is left out.
    if let [first, .., last, _] = *arrivals {
        let rate = (arrivals.len() - 2) as f64 / (last - first).as_secs_f64();
        report += &format!(", then {rate:.1} tokens/s");
    }
    report
}
