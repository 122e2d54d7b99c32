//! A tower of plain layers, and pictures whose rows turn by their lines and columns.

use std::fs;

use libmir_cuda::libmir_models::{Checkpoint, images::ImageProcessor};
use libmir_cuda::libmir_runtime::{Engine, EngineOptions, Prompt, RequestOptions, SessionOptions};
use libmir_cuda::{CudaModel, CudaModelSession};
use serde_json::json;

use crate::support::{Fixture, backends, batch_logits};
use crate::vision::check_tower;

fn fixture() -> Fixture {
    let mut fixture = Fixture::open("../vision-grid");
    fixture.checkpoint = fixture.checkpoint.with_vision().unwrap();
    fixture
}

/// One of text, and one with pictures.
fn prompts(fixture: &Fixture) -> [Prompt; 2] {
    let processor = ImageProcessor::new(&fixture.checkpoint).unwrap();
    let files = ["wide.png", "tall.webp"].map(|name| fs::read(fixture.folder.join(name)).unwrap());
    let images = files.map(|file| processor.read(&file).unwrap());
    [
        Prompt::from(&fixture.tokens[..7]),
        processor.expanded_prompt(&fixture.tokens, &images).unwrap(),
    ]
}

#[test]
#[ignore = "needs a GPU"]
fn image_files_give_the_logits_of_transformers_beside_text_and_through_decode() {
    let fixture = fixture();
    let prompts = prompts(&fixture);
    for backend in backends() {
        let model = fixture.model(&backend);
        for (rows, is_deterministic) in [(1, false), (5, false), (256, false), (1, true)] {
            let options =
                SessionOptions::new().with_chunk_rows(rows).with_deterministic(is_deterministic);
            let session = CudaModelSession::new(&model, options).unwrap();
            batch_logits(session, &prompts)
                .iter()
                .for_each(|logits| fixture.assert_logits(0, logits));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn published_heads_match_the_reference_at_extreme_shapes() {
    let tower = json!({"hidden_size": 216, "intermediate_size": 100, "depth": 1, "num_heads": 3,
        "patch_size": 16, "out_hidden_size": 64, "num_position_embeddings": 49});
    check_tower(
        &fixture().resized(json!({ "vision_config": tower })),
        [(384, 32), (32, 32), (64, 160)],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_warm_session_with_its_own_head_gives_the_plain_answers_behind_pictures() {
    let fixture = fixture();
    let checkpoint = Checkpoint::random(&fixture.folder, 1).unwrap().with_vision().unwrap();
    let checkpoint = checkpoint.with_own_drafter().unwrap();
    for backend in backends() {
        let model = CudaModel::load(&backend, &checkpoint, |_, _| {}).unwrap();
        let [(plain, _), (drafted, drafts)] = [0, 4].map(|length| {
            let options = SessionOptions::new().with_capacity(2, 256).with_chunk_rows(12);
            let mut session =
                CudaModelSession::new(&model, options.with_deterministic(true)).unwrap();
            session.warm_up().unwrap();
            let mut engine =
                Engine::new(session, EngineOptions::new().with_draft_length(length)).unwrap();
            for prompt in prompts(&fixture) {
                engine
                    .submit(
                        prompt,
                        RequestOptions::new().with_max_tokens(24).with_log_probabilities(1),
                    )
                    .unwrap();
            }
            let answers =
                engine.run().unwrap().into_iter().map(|it| (it.tokens, it.log_probabilities));
            (Vec::from_iter(answers), engine.statistics().drafts[0])
        });
        assert!(drafts > 4 && plain[1].0.len() == 24);
        assert_eq!(plain, drafted);
    }
}
