//! A scheduler of one's own: `cargo run --release --example scheduler -- MODEL QUESTION...`
//!
//! It runs the shortest prompts first, a few at a time. A place that comes free is taken in the next
//! step, in which the new prompt runs in chunks beside the others' decoding.

use libmir::libmir_runtime::Uuid;
use libmir::libmir_runtime::backend::{
    Executor, Input, NO_TOKEN, SamplingLogits, SequenceStep, Step,
};
use libmir::libmir_runtime::kv::{BlockTable, PageAllocator};
use libmir::{Capacity, Chat, Demand, LoadOptions, Model};

const PLACES: usize = 2;
const CHUNK_TOKENS: usize = 16;
const ANSWER_TOKENS: usize = 24;

struct Request {
    id: Uuid,
    prompt: usize,
    /// The prompt, and the answer so far.
    tokens: Vec<u32>,
    /// Counts the tokens that have run, and those of the step that is about to.
    table: BlockTable,
    /// Where that step's tokens start.
    next: usize,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let source = arguments.next().ok_or("usage: scheduler MODEL QUESTION...")?;
    let model = Model::load(source, LoadOptions::new())?;
    let mut waiting = Vec::new();
    for question in arguments {
        let tokens = model.text().encode_chat(&Chat::new().with_message("user", &question))?;
        let (id, table) = (Uuid::new_v4(), BlockTable::new());
        waiting.push(Request { id, prompt: tokens.len(), tokens, table, next: 0 });
    }
    waiting.sort_by_key(|request| request.prompt);

    // The pool holds the longest requests together, so none ever has to give up its pages.
    let demands = waiting.iter().map(|it| Demand { prompt: it.prompt, answer: ANSWER_TOKENS });
    let mut session =
        model.session(Capacity::new().with_max_batch(PLACES).with_demands(demands))?;
    let mut pages = PageAllocator::new(session.limits().page_size, session.limits().page_count)?;

    let (mut waiting, mut running) = (waiting.into_iter(), Vec::<Request>::new());
    loop {
        running.extend(waiting.by_ref().take(PLACES - running.len()));
        if running.is_empty() {
            return Ok(());
        }
        for request in &mut running {
            request.next = request.table.token_count();
            let rows = (request.tokens.len() - request.next).min(CHUNK_TOKENS);
            pages.grow(&mut request.table, rows)?;
        }
        let sequences = Vec::from_iter(running.iter().map(|request| {
            let input = Input::Tokens(&request.tokens[request.next..request.table.token_count()]);
            SequenceStep::new(request.id, input, &request.table, SamplingLogits::None)
        }));
        session.enqueue(&Step::new(&sequences))?;

        for (mut request, token) in
            std::mem::take(&mut running).into_iter().zip(session.read()?.tokens)
        {
            if token == NO_TOKEN {
                return Err("the model's logits are not numbers".into());
            }
            // What follows a chunk in the middle of a prompt is known already.
            let is_new = request.table.token_count() == request.tokens.len();
            let stops = is_new && model.text().stop_tokens().contains(&token);
            request.tokens.extend((is_new && !stops).then_some(token));
            let answer = &request.tokens[request.prompt..];
            if stops || answer.len() == ANSWER_TOKENS {
                println!("{}", model.text().tokenizer().decode(answer)?);
                pages.release(&mut request.table)?;
            } else {
                running.push(request);
            }
        }
    }
}
