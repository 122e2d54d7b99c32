//! Images and spans, against transformers and against the reference.

use std::fs;
use std::slice::from_ref;

use libmir_cuda::libmir_models::images::ImageProcessor;
use libmir_cuda::libmir_models::{Checkpoint, Image};
use libmir_cuda::libmir_runtime::backend::{
    EmbeddingSpan, Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::libmir_runtime::kv::BlockTable;
use libmir_cuda::libmir_runtime::{
    Engine, EngineOptions, Prompt, RequestOptions, SessionOptions, Uuid,
};
use libmir_cuda::{CudaImageEncoder, CudaModel, CudaModelSession};
use libmir_reference::{ReferenceModel, ReferenceSession};
use serde_json::{Value, json};

use crate::support::{
    Fixture, assert_refused, backends, batch_logits, blank, random, read, relative_error, widen,
};

fn options() -> SessionOptions {
    SessionOptions::new().with_page_size(4).with_capacity(3, 512)
}

/// The fixture with its tower, and its prompt.
fn fixture() -> (Fixture, Prompt) {
    let mut fixture = Fixture::open("../vision");
    fixture.checkpoint = fixture.checkpoint.with_vision().unwrap();
    let processor = ImageProcessor::new(&fixture.checkpoint).unwrap();
    let files = ["wide.png", "tall.webp"].map(|name| fs::read(fixture.folder.join(name)).unwrap());
    let images = files.map(|file| processor.read(&file).unwrap());
    let prompt = processor.expanded_prompt(&fixture.tokens, &images).unwrap();
    (fixture, prompt)
}

/// All logits of a prompt, from steps that end at `cuts`. Each step begins with another sequence.
fn logits(session: &mut impl Executor, prompt: &Prompt, cuts: &[usize]) -> Vec<f32> {
    let (mut logits, mut start) = (Vec::new(), 0);
    for &end in cuts.iter().chain([&prompt.tokens.len()]) {
        let tables = [(128..129, 1), (0..128, end)]
            .map(|(pages, count)| BlockTable::from_pages(pages.rev().collect(), count));
        let is_inside = |span: &&EmbeddingSpan| (start..end).contains(&span.positions().start);
        let spans: Vec<_> = prompt.spans.iter().filter(is_inside).cloned().collect();
        let sequence = |tokens, table| {
            SequenceStep::new(Uuid::new_v4(), Input::Tokens(tokens), table, SamplingLogits::Full)
        };
        let own = sequence(&prompt.tokens[start..end], &tables[1]).with_spans(&spans);
        let sequences = [sequence(&[1], &tables[0]), own];
        session
            .enqueue(&Step::new(&sequences).with_readback(Readback::Logits(Positions::All)))
            .unwrap();
        logits.extend(&session.read().unwrap().values[session.limits().vocabulary..]);
        start = end;
    }
    logits
}

#[test]
#[ignore = "needs a GPU"]
fn image_files_give_the_logits_of_transformers() {
    let (fixture, prompt) = fixture();
    for backend in backends() {
        for cuts in [&[][..], &[8, 68, 69, 135]] {
            fixture.assert_logits(
                0,
                &logits(&mut fixture.session(&backend, options()), &prompt, cuts),
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rows_on_the_device_or_the_host_need_no_tower() {
    let ((fixture, images), text_only) = (fixture(), Fixture::open("../vision"));
    for backend in backends() {
        let mut encoder = CudaImageEncoder::load(&backend, &fixture.checkpoint).unwrap();
        let [first, second] = [0, 1].map(|index| {
            let image: &Image = images.spans[index].content().unwrap();
            let mut rows = blank(&backend, image.tokens() * fixture.checkpoint.spec().hidden_size);
            encoder.encode(image, &mut rows).unwrap();
            rows
        });
        let spans = [
            EmbeddingSpan::from_content(images.spans[0].positions(), first, b"first"),
            EmbeddingSpan::from_values(images.spans[1].positions(), read(&backend, &second)),
        ];
        let mut prompt = images.clone();
        prompt.spans = spans.map(|span| span.with_two_way(true)).into();
        let mut session = text_only.session(&backend, options());
        fixture.assert_logits(0, &logits(&mut session, &prompt, &[]));

        assert_refused(session.check_span(&images.spans[0]), "takes no images");
        let short = EmbeddingSpan::from_content(0..2, blank(&backend, 63), b"short");
        assert_refused(session.check_span(&short), "63 values, not 2 rows of 32");
    }
}

/// Spans that cross blocks of queries and tiles of keys, and one that is a whole decode step.
#[test]
#[ignore = "needs a GPU"]
fn spans_match_the_reference_at_every_head_size() {
    let span = |positions: std::ops::Range<usize>, is_two_way| {
        let values = widen(&random(positions.start as u64, positions.len() * 64));
        EmbeddingSpan::from_values(positions, values).with_two_way(is_two_way)
    };
    let mut prompt = Prompt::from((0..330).map(|index| index * 7 % 50).collect::<Vec<_>>());
    prompt.spans =
        vec![span(3..4, true), span(9..280, true), span(280..300, false), span(305..330, true)];
    for backend in backends() {
        for head_size in [64, 128, 256, 512] {
            let sizes = json!({"hidden_size": 64, "head_dim": head_size, "num_attention_heads": 2,
                "num_key_value_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 512});
            let checkpoint = Fixture::open("llama").resized(sizes);
            let reference = ReferenceModel::load(&checkpoint, |_, _| {}).unwrap();
            let expected =
                logits(&mut ReferenceSession::new(&reference, options()).unwrap(), &prompt, &[]);
            let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
            let actual =
                logits(&mut CudaModelSession::new(&model, options()).unwrap(), &prompt, &[3, 4]);
            let width = checkpoint.spec().vocabulary;
            for (position, (actual, expected)) in
                actual.chunks(width).zip(expected.chunks(width)).enumerate()
            {
                let error = relative_error(actual, expected);
                assert!(error < 0.03, "heads of {head_size} are off by {error} at {position}");
            }
        }
    }
}

/// More heads than one pass of the rotation takes, fewer KV heads, and no standardization.
#[test]
#[ignore = "needs a GPU"]
fn another_tower_matches_the_reference_at_extreme_shapes() {
    let (fixture, _) = fixture();
    let tower: Value = json!({"hidden_size": 40, "intermediate_size": 24, "num_hidden_layers": 1,
        "num_attention_heads": 48, "num_key_value_heads": 12, "head_dim": 8, "patch_size": 2});
    check_tower(&fixture.resized(json!({"vision_config": tower})), [(180, 6), (6, 6), (12, 60)]);
}

/// Encodes random pictures of these widths and heights.
pub fn check_tower(checkpoint: &Checkpoint, sizes: [(usize, usize); 3]) {
    let reference = ReferenceModel::load(checkpoint, |_, _| {}).unwrap();
    for backend in backends() {
        let mut encoder = CudaImageEncoder::load(&backend, checkpoint).unwrap();
        for (width, height) in sizes {
            let mut rng = fastrand::Rng::with_seed(3);
            let pixels: Vec<_> = (0..width * height * 3).map(|_| rng.u8(..)).collect();
            let image = Image::new(encoder.spec(), width, height, pixels).unwrap();
            let expected = reference.encode_image(&image).unwrap();
            let mut rows = blank(&backend, expected.len());
            encoder.encode(&image, &mut rows).unwrap();
            let error = relative_error(&read(&backend, &rows), &expected);
            assert!(error < 0.03, "{image:?} is off by {error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_rows_of_a_span_get_the_own_inputs_of_the_padding_token() {
    let fixture = Fixture::open("gemma4-layer-inputs");
    let values = widen(&random(1, 6 * fixture.checkpoint.spec().hidden_size));
    let prompt =
        Prompt::from(&fixture.tokens[..20]).with_span(EmbeddingSpan::from_values(4..10, values));
    let reference = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
    let expected =
        batch_logits(ReferenceSession::new(&reference, options()).unwrap(), from_ref(&prompt));
    for backend in backends() {
        let actual = batch_logits(fixture.session(&backend, options()), from_ref(&prompt));
        assert!(relative_error(&actual[0], &expected[0]) < fixture.tolerance());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_same_picture_hits_the_cache_and_another_does_not() {
    let (fixture, prompt) = fixture();
    let first: &Image = prompt.spans[0].content().unwrap();
    let processor = ImageProcessor::new(&fixture.checkpoint).unwrap();
    let other = processor.expanded_prompt(&prompt.tokens, &[first.clone(), first.clone()]).unwrap();
    let text = Prompt::from(&prompt.tokens[..3]);
    for backend in backends() {
        let session =
            fixture.session(&backend, options().with_max_rows(66).with_deterministic(true));
        let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
        let mut answer_beside_text = |prompt: &Prompt| {
            for prompt in [&text, prompt] {
                let options = RequestOptions::new().with_max_tokens(4).with_log_probabilities(0);
                engine.submit(prompt.clone(), options).unwrap();
            }
            let answer = engine.run().unwrap().remove(1);
            (answer.usage.cached_tokens, answer.log_probabilities)
        };
        let (_, cold) = answer_beside_text(&prompt);
        assert_eq!(cold.len(), 4);
        assert_eq!(answer_beside_text(&prompt), (140, cold.clone()));
        let (cached, figures) = answer_beside_text(&other);
        assert!(cached == 72 && figures != cold, "{cached}");
    }
}
