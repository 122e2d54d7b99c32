//! A family from outside, on both back ends.

#[path = "../../../libmir/examples/family/exaone4.rs"]
mod example;

use std::fs;

use libmir_cuda::libmir_models::{self, Checkpoint, DecoderSpec, Mixer, ModelFiles};
use libmir_cuda::libmir_runtime::SessionOptions;
use libmir_reference::{ReferenceModel, ReferenceSession};

use crate::support::{Fixture, assert_refused, backends, batch_logits};

const FOLDER: &str = "../../fixtures/outside";

fn fixture() -> Fixture {
    Fixture::open_as("../outside", example::family)
}

fn reference_error(checkpoint: &Checkpoint) -> f32 {
    let (fixture, model) = (fixture(), ReferenceModel::load(checkpoint, |_, _| {}).unwrap());
    let session = ReferenceSession::new(&model, SessionOptions::new()).unwrap();
    let logits = batch_logits(session, &[&fixture.tokens[..]]).remove(0);
    fixture.errors(0, &logits).max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap()
}

fn in_memory() -> ModelFiles {
    let files =
        ModelFiles::from_config(&fs::read_to_string(format!("{FOLDER}/config.json")).unwrap());
    files
        .unwrap()
        .with_safetensors(fs::read(format!("{FOLDER}/model.safetensors")).unwrap())
        .unwrap()
}

#[test]
fn the_example_matches_its_fixture_from_a_folder_and_from_memory() {
    assert_refused(Checkpoint::open(FOLDER), "exaone4");
    assert!(reference_error(&fixture().checkpoint) < 1e-3);
    assert!(reference_error(&Checkpoint::new(in_memory(), example::family).unwrap()) < 1e-3);
}

#[test]
fn a_tensor_from_memory_takes_the_place_of_a_stored_one() {
    let files = in_memory().with_tensor("model.norm.weight", &[48], &[1.0; 48]).unwrap();
    assert!(reference_error(&Checkpoint::new(files, example::family).unwrap()) > 0.1);
    assert_refused(in_memory().with_tensor("short", &[2, 3], &[0.0; 5]), "5 values");
}

#[test]
fn a_description_whose_parts_do_not_fit_is_refused_by_name() {
    type Edit = fn(&mut DecoderSpec);
    let edits: [(Edit, &str); 5] = [
        (|spec| spec.layers.clear(), "layers"),
        (|spec| spec.head.rows -= 1, "`lm_head.weight`"),
        (|spec| spec.layers[2].branch_scale = f32::NAN, "layer 2"),
        (|spec| spec.final_norm.weight.as_mut().unwrap().name = "absent".into(), "`absent`"),
        (
            |spec| {
                let Mixer::Attention(attention) = &mut spec.layers[1].mixer else { panic!() };
                attention.shares = Some(1);
            },
            "an earlier layer",
        ),
    ];
    for (edit, cause) in edits {
        let edited = |files: &ModelFiles| {
            let mut spec = example::family(files)?;
            edit(&mut spec);
            Ok(spec)
        };
        assert_refused(Checkpoint::new(in_memory(), edited), cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_example_matches_its_fixture_on_the_gpu() {
    let fixture = fixture();
    for (backend, rows) in backends().flat_map(|backend| [(backend.clone(), 1), (backend, 7)]) {
        let session = fixture.session(&backend, SessionOptions::new().with_max_rows(rows));
        fixture.assert_logits(0, &batch_logits(session, &[&fixture.tokens[..]])[0]);
    }
}
