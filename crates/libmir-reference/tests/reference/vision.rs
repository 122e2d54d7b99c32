use std::{fs, path::Path};

use libmir_models::{Checkpoint, images::ImageProcessor};
use libmir_reference::ReferenceModel;
use libmir_runtime::{
    Engine, EngineOptions, Prompt, RequestOptions,
    backend::{EmbeddingSpan, Input},
    kv::BlockTable,
};
use safetensors::SafeTensors;

use crate::support::{ALL_LOGITS, Fixture, open_session, options, run, sequence, session};

const PICTURES: [&str; 2] = ["wide.png", "tall.webp"];

pub fn fixture() -> Fixture {
    Fixture::open("../vision")
}

pub fn open(folder: &Path) -> (Checkpoint, Prompt) {
    let checkpoint = Checkpoint::open(folder).unwrap().with_vision().unwrap();
    let processor = ImageProcessor::new(&checkpoint).unwrap();
    let images =
        PICTURES.map(|name| processor.read(&fs::read(folder.join(name)).unwrap()).unwrap());
    (checkpoint, processor.expanded_prompt(&fixture().tokens, &images).unwrap())
}

fn logits(checkpoint: &Checkpoint, Prompt { tokens, spans, .. }: &Prompt) -> Vec<f32> {
    let table = BlockTable::from_pages((0..64).rev().collect(), tokens.len());
    let step = [sequence(0, Input::Tokens(tokens), &table).with_spans(spans)];
    run(&mut session(checkpoint, options()), &step, ALL_LOGITS).values
}

fn error_of(folder: &Path) -> f32 {
    let (checkpoint, prompt) = open(folder);
    fixture().error(&logits(&checkpoint, &prompt))
}

#[test]
fn image_files_give_the_logits_of_transformers() {
    let error = error_of(&fixture().folder);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn the_fixture_notices_each_knock_out() {
    let fixture = fixture();
    let bytes = fs::read(fixture.folder.join("expected.safetensors")).unwrap();
    let in_transformers = SafeTensors::deserialize(&bytes).unwrap().tensor("knock_outs").unwrap();
    let mut errors: Vec<f32> = bytemuck::pod_collect_to_vec(in_transformers.data());

    let (checkpoint, mut causal) = open(&fixture.folder);
    causal.spans = causal.spans.into_iter().map(|span| span.with_two_way(false)).collect();
    let causal_error = fixture.error(&logits(&checkpoint, &causal));
    assert!((causal_error - errors[0]).abs() < 0.01, "{causal_error}");

    for suffix in ["std_bias", "position_embedding_table"] {
        errors.push(error_of(fixture.with_tensors(suffix, |bytes| bytes.fill(0)).path()));
    }
    assert!(errors.iter().all(|&error| error > 5.0 * fixture.bf16_error), "{errors:?}");
}

#[test]
fn rows_from_an_encoder_of_ones_own_need_no_tower() {
    let (checkpoint, prompt) = open(&fixture().folder);
    let (model, mut encoded) =
        (ReferenceModel::load(&checkpoint, |_, _| {}).unwrap(), prompt.clone());
    for span in &mut encoded.spans {
        let values = model.encode_image(span.content().unwrap()).unwrap();
        *span = EmbeddingSpan::from_values(span.positions(), values).with_two_way(true);
    }
    let text_only = Checkpoint::open(fixture().folder).unwrap();
    assert_eq!(logits(&text_only, &encoded), logits(&checkpoint, &prompt));

    let mut engine = Engine::new(open_session(fixture().folder), EngineOptions::new()).unwrap();
    let error = engine.submit(prompt, RequestOptions::new()).unwrap_err();
    assert!(error.to_string().contains("takes no images"), "{error}");
}

#[test]
fn a_cached_picture_gives_the_same_answer_and_another_does_not_hit() {
    let (checkpoint, prompt) = open(&fixture().folder);
    let session = session(&checkpoint, options().with_max_rows(66));
    let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
    let mut answer = |prompt: &Prompt| {
        let options = RequestOptions::new().with_max_tokens(3).with_log_probabilities(0);
        engine.submit(prompt.clone(), options).unwrap();
        let answer = engine.run().unwrap().remove(0);
        (answer.usage.cached_tokens, answer.log_probabilities)
    };
    let (_, cold) = answer(&prompt);
    assert_eq!(answer(&prompt), (140, cold.clone()));

    let processor = ImageProcessor::new(&checkpoint).unwrap();
    let first = prompt.spans[0].content::<libmir_models::Image>().unwrap();
    let other = processor.expanded_prompt(&prompt.tokens, &[first.clone(), first.clone()]).unwrap();
    let (cached, figures) = answer(&other);
    assert!(cached == 72 && figures != cold, "{cached}");
}
