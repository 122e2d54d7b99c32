//! A scheduler of one's own: `cargo run --release --example scheduler -- MODEL QUESTION...`
//!
//! It runs the shortest prompts first, a few at a time. A place that comes free is taken in the next
//! step, in which the new prompt runs in chunks beside the others' decoding, and starts from what
//! the prefix cache has of it.

use libmir::libmir_runtime::Uuid;
use libmir::libmir_runtime::backend::{
    Executor, Input, NO_TOKEN, SamplingLogits, SequenceStep, Step,
};
use libmir::libmir_runtime::kv::{Content, Lease};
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
    lease: Lease,
    /// Where that step's tokens start.
    next: usize,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let source = arguments.next().ok_or("usage: scheduler MODEL QUESTION...")?;
    let model = Model::load(source, LoadOptions::new())?;
    let mut waiting = Vec::new();
    for question in arguments {
        waiting.push(model.text().encode_chat(&Chat::new().with_message("user", &question))?);
    }
    waiting.sort_by_key(Vec::len);

    // The pool holds the longest requests together, so none ever has to give up its pages.
    let demands = waiting.iter().map(|it| Demand { prompt: it.len(), answer: ANSWER_TOKENS });
    let mut session =
        model.session(Capacity::new().with_max_batch(PLACES).with_demands(demands))?;
    let mut cache = session.limits().cache_manager()?;

    let (mut waiting, mut running) = (waiting.into_iter(), Vec::<Request>::new());
    loop {
        let mut copies = Vec::new();
        for tokens in waiting.by_ref().take(PLACES - running.len()) {
            // A prompt's last token must run, to give logits.
            let (lease, first_copies) =
                cache.find(Content::new(&tokens[..tokens.len() - 1], &[]))?;
            copies.extend(first_copies);
            running.push(Request {
                id: Uuid::new_v4(),
                prompt: tokens.len(),
                tokens,
                lease,
                next: 0,
            });
        }
        if running.is_empty() {
            return Ok(());
        }
        for request in &mut running {
            request.next = request.lease.token_count();
            let rows = (request.tokens.len() - request.next).min(CHUNK_TOKENS);
            cache.grow(&mut request.lease, rows)?;
        }
        let sequences = Vec::from_iter(running.iter().map(|request| {
            let input = Input::Tokens(&request.tokens[request.next..request.lease.token_count()]);
            SequenceStep::new(request.id, input, request.lease.table(), SamplingLogits::None)
        }));
        session.enqueue(&Step::new(&sequences).with_copies(&copies))?;

        for (mut request, token) in
            std::mem::take(&mut running).into_iter().zip(session.read()?.tokens)
        {
            if token == NO_TOKEN {
                return Err("the model's logits are not numbers".into());
            }
            let ran = request.lease.token_count();
            cache.commit(&mut request.lease, Content::new(&request.tokens[..ran], &[]))?;
            // What follows a chunk in the middle of a prompt is known already.
            let is_new = ran == request.tokens.len();
            let stops = is_new && model.text().stop_tokens().contains(&token);
            request.tokens.extend((is_new && !stops).then_some(token));
            let answer = &request.tokens[request.prompt..];
            if stops || answer.len() == ANSWER_TOKENS {
                println!("{}", model.text().tokenizer().decode(answer)?);
                cache.release(&mut request.lease)?;
            } else {
                running.push(request);
            }
        }
    }
}
