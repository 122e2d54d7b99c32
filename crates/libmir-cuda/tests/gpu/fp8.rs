//! Sessions whose KV pages are FP8.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::libmir_runtime::kv::KvElement;
use libmir_reference::{ReferenceModel, ReferenceSession};

use crate::support::{Fixture, backends, options, relative_error, table};

fn logits(session: &mut impl Executor, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let (mut logits, mut length) = (Vec::new(), 0);
    for tokens in tokens.chunks(chunk) {
        length += tokens.len();
        let (input, table) = (Input::Tokens(tokens), table(0, length));
        let sequences = [SequenceStep::new(Uuid::nil(), input, &table, SamplingLogits::Full)];
        let step = Step::new(&sequences).with_readback(Readback::Logits(Positions::All));
        session.enqueue(&step).unwrap();
        logits.extend(session.read().unwrap().values);
    }
    logits
}

/// Last bits decide how a value rounds, so the two back ends agree only on the size of the error.
#[test]
#[ignore = "needs a GPU"]
fn fp8_pages_take_half_the_memory_and_cost_what_they_do_on_the_reference() {
    let narrow = options(1).with_kv_element(KvElement::Fp8);
    for fixture in ["llama", "gemma3"].map(Fixture::open) {
        let model = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
        let [exact, rounded] = [options(1), narrow].map(|options| {
            logits(&mut ReferenceSession::new(&model, options).unwrap(), &fixture.tokens, 1)
        });
        let tolerance = relative_error(&rounded, &exact) + fixture.tolerance();
        for backend in backends() {
            let mut session = fixture.session(&backend, narrow);
            let mut wide = fixture.session(&backend, options(1));
            for (cache, wide) in session.caches_mut().iter().zip(wide.caches_mut()) {
                assert_eq!(
                    2 * cache.pages().layout().page_bytes(),
                    wide.pages().layout().page_bytes()
                );
            }
            for chunk in [1, 7] {
                let error = relative_error(&logits(&mut session, &fixture.tokens, chunk), &exact);
                assert!(error <= tolerance, "off by {error} in chunks of {chunk}");
            }
        }
    }
}
