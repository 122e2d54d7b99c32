//! Answers a file of prompts, all at once.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use libmir::{RequestOverrides, Session};
use libmir_runtime::backend::Executor;
use libmir_runtime::{AnswerCollector, Engine, Statistics};
use rayon::prelude::*;

use super::args::Args;
use super::lines::{self, Content, Task};
use super::output::Output;
use super::prompt::{Encoder, Prompt};
use super::service::Service;
use crate::terminal::note;

pub fn run(args: &Args, path: &Path, flags: &RequestOverrides) -> Result<()> {
    let lines = lines::read(path, flags)?;
    let (labels, tasks): (Vec<_>, Vec<_>) = lines.tasks.into_iter().unzip();
    let (service, prompts) = Service::start(args, |encoder| Ok(encode(encoder, tasks)))?;
    let mut engine = service.engine(prompts.iter().flatten())?;
    for field in &lines.ignored_fields {
        note(format_args!("`{field}` is no setting of a prompt, so it is ignored"));
    }

    let mut output = Output::new(labels, args.logprobs.is_some());
    let started = Instant::now();
    serve(&service, &mut engine, prompts, &mut output)?;
    let generated = output.finish()?;
    service.report(&speed(engine.statistics(), generated, started.elapsed()), engine.statistics());
    Ok(())
}

fn encode(encoder: &Encoder, tasks: Vec<Result<Task>>) -> Vec<Result<Prompt>> {
    let encode = |Task { content, chat, overrides }| match content {
        Content::Text(text) if encoder.args.raw => encoder.text(&text, overrides),
        Content::Text(text) => encoder.chat(chat, vec![encoder.message(&text)], overrides),
        Content::Messages(messages) => encoder.chat(chat, messages, overrides),
    };
    tasks.into_par_iter().map(|task| encode(task?)).collect()
}

fn serve(
    service: &Service,
    engine: &mut Engine<Session>,
    prompts: Vec<Result<Prompt>>,
    output: &mut Output,
) -> Result<()> {
    let (mut prompts, batch) =
        (prompts.into_iter().enumerate(), engine.executor().limits().max_sequences);
    let (mut collector, mut submitted) = (AnswerCollector::new(), HashMap::new());
    loop {
        // A request holds a decoder, so only enough wait to fill the next step.
        while engine.statistics().waiting < batch
            && let Some((index, prompt)) = prompts.next()
        {
            match prompt.and_then(|prompt| service.submit(engine, prompt)) {
                Ok(request) => drop(submitted.insert(request, index)),
                Err(error) => output.refuse(index, &error)?,
            }
        }
        if engine.is_idle() {
            return Ok(());
        }
        for answer in engine.step()?.into_iter().filter_map(|event| collector.push(event)) {
            if let Some(index) = submitted.remove(&answer.request) {
                output.answer(index, answer)?;
            }
        }
    }
}

fn speed(statistics: Statistics, generated: usize, time: Duration) -> String {
    let Statistics { prompt_tokens, cached_tokens, preemptions, .. } = statistics;
    let seconds = time.as_secs_f64();
    format!(
        "{prompt_tokens} prompt tokens ({cached_tokens} cached), {generated} generated in \
         {seconds:.2} s, {:.1} tokens/s, {preemptions} preemptions",
        generated as f64 / seconds
    )
}
