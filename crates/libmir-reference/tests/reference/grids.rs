//! Pictures whose rows turn by their lines and columns.

use std::{fs, path::Path};

use libmir_models::{Checkpoint, Image, images::ImageProcessor};
use libmir_runtime::{Engine, EngineOptions, Prompt, RequestOptions, backend::Positions};
use safetensors::SafeTensors;

use crate::support::{Fixture, roomy_options, session};

fn fixture() -> Fixture {
    Fixture::open("../vision-grid")
}

/// The prompt is made from the tokens of the chat template, with one placeholder for each picture.
fn open(folder: &Path) -> (Checkpoint, Prompt) {
    let checkpoint = Checkpoint::open(folder).unwrap().with_vision().unwrap();
    let processor = ImageProcessor::new(&checkpoint).unwrap();
    let bytes = fs::read(folder.join("expected.safetensors")).unwrap();
    // Resizing may differ from Pillow's by a level, so the model gets the pixels that transformers had.
    let images = ["wide.png", "tall.webp"].map(|name| {
        let read = processor.read(&fs::read(folder.join(name)).unwrap()).unwrap();
        let expected = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        assert_eq!(expected.shape(), [read.height(), read.width(), 3]);
        assert!(read.pixels().iter().zip(expected.data()).all(|(a, e)| a.abs_diff(*e) <= 1));
        Image::new(
            checkpoint.vision().unwrap(),
            read.width(),
            read.height(),
            expected.data().to_vec(),
        )
        .unwrap()
    });
    let mut tokens = fixture().tokens;
    tokens.dedup();
    (checkpoint, processor.prompt(&tokens, &images).unwrap())
}

fn error((checkpoint, prompt): (Checkpoint, Prompt), chunk_rows: usize) -> f32 {
    let session = session(&checkpoint, roomy_options().with_chunk_rows(chunk_rows));
    let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
    engine
        .submit(prompt, RequestOptions::new().with_max_tokens(1).with_logits(Positions::All))
        .unwrap();
    fixture().error(&engine.run().unwrap()[0].report.logits)
}

#[test]
fn pictures_give_the_logits_of_transformers_in_steps_shorter_than_a_picture() {
    assert_eq!(open(&fixture().folder).1.tokens, fixture().tokens);
    for rows in [1, 5, 256] {
        let error = error(open(&fixture().folder), rows);
        assert!(error < 1e-3, "{error} in steps of {rows}");
    }
}

#[test]
fn the_fixture_notices_each_knock_out() {
    let (fixture, (checkpoint, mut as_text)) = (fixture(), open(&fixture().folder));
    as_text.spans = as_text.spans.into_iter().map(|span| span.with_columns(0)).collect();
    let mut errors = vec![error((checkpoint, as_text), 256)];
    for suffix in ["pos_embed.weight", "norm1.bias", "merger.norm.bias", "qkv.bias"] {
        errors.push(error(open(fixture.with_tensors(suffix, |bytes| bytes.fill(0)).path()), 256));
    }
    assert!(errors.iter().all(|&error| error > 2.5 * fixture.bf16_error), "{errors:?}");
}

#[test]
fn text_after_a_cached_picture_keeps_its_coordinates() {
    let (checkpoint, prompt) = open(&fixture().folder);
    let mut engine =
        Engine::new(session(&checkpoint, roomy_options()), EngineOptions::new()).unwrap();
    let [cold, warm] = [(); 2].map(|()| {
        engine
            .submit(
                prompt.clone(),
                RequestOptions::new().with_max_tokens(4).with_log_probabilities(0),
            )
            .unwrap();
        engine.run().unwrap().remove(0)
    });
    assert!(warm.usage.cached_tokens >= prompt.spans[0].positions().end, "{:?}", warm.usage);
    assert_eq!(warm.log_probabilities, cold.log_probabilities);
}

#[test]
fn a_models_own_head_gives_the_plain_answer_behind_pictures() {
    let random = Checkpoint::random(fixture().folder, 1).unwrap().with_vision().unwrap();
    let (checkpoint, (_, prompt)) = (random.with_own_drafter().unwrap(), open(&fixture().folder));
    let [plain, drafted] = [0, 4].map(|length| {
        let session = session(&checkpoint, roomy_options().with_chunk_rows(12));
        let options = EngineOptions::new().with_draft_length(length);
        let mut engine = Engine::new(session, options).unwrap();
        let request = RequestOptions::new().with_max_tokens(24).with_log_probabilities(1);
        engine.submit(prompt.clone(), request).unwrap();
        engine.run().unwrap().remove(0)
    });
    assert!(drafted.usage.drafts > 4 && plain.tokens.len() == 24, "{:?}", drafted.usage);
    assert_eq!(plain.log_probabilities, drafted.log_probabilities);
}
