//! Which files are fetched.

use libmir::{DeviceChoice, Error, Needs, StoredModel, locate};

use crate::mock::files_of;
use crate::support::{CONFIG, FILES, ID, Scene, WEIGHTS, assert_fails, chat_model, with};

const INDEX: &str = "model.safetensors.index.json";
const SHARDED: &str = "../../fixtures/models/mistral-sharded";
const SHARDS: &str = "model-00001-of-00003.safetensors model-00002-of-00003.safetensors \
                      model-00003-of-00003.safetensors";
const ONLY_WEIGHTS: Needs = Needs { weights: true, text: false };

fn downloads(scene: &Scene, needs: Needs) -> String {
    locate(ID, needs, &scene.options()).unwrap();
    scene.mock.take_downloads()
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let scene = Scene::new(with(chat_model(), "consolidated.safetensors", "a copy"));
    assert_eq!(downloads(&scene, Needs::CONFIG), CONFIG);
    let text = FILES.into_iter().filter(|file| ![CONFIG, WEIGHTS].contains(file));
    assert_eq!(
        downloads(&scene, Needs { weights: false, text: true }),
        Vec::from_iter(text).join(" ")
    );
    assert_eq!(downloads(&scene, Needs::ALL), WEIGHTS);
    assert_eq!(downloads(&scene, Needs::ALL), "");
}

#[test]
fn shards_are_those_that_the_index_names() {
    let scene = Scene::new(files_of(SHARDED));
    assert_eq!(downloads(&scene, ONLY_WEIGHTS), format!("{CONFIG} {SHARDS} {INDEX}"));
}

#[test]
fn a_stale_index_is_passed_over_for_the_weights_that_are_there() {
    let stale = r#"{"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}"#;
    for (files, weights) in [(chat_model(), WEIGHTS), (files_of(SHARDED), SHARDS)] {
        let scene = Scene::new(with(files, INDEX, stale));
        assert_eq!(downloads(&scene, ONLY_WEIGHTS), format!("{CONFIG} {weights} {INDEX}"));
        let offline = scene.options().with_hub(scene.hub().with_offline(true));
        StoredModel::open_without_text(ID, offline).unwrap();
    }
}

#[test]
fn the_single_file_may_be_one_shard_among_others() {
    let index = r#"{"weight_map": {"a": "model.safetensors", "b": "./head.safetensors"}}"#;
    let scene = Scene::new(with(with(chat_model(), INDEX, index), "head.safetensors", "head"));
    let files = format!("{CONFIG} head.safetensors {WEIGHTS} {INDEX}");
    assert_eq!(downloads(&scene, ONLY_WEIGHTS), files);
}

#[test]
fn modelopts_own_settings_come_with_the_config() {
    let scene = Scene::new(files_of("../../fixtures/models/modelopt-nvfp4"));
    assert_eq!(downloads(&scene, Needs::CONFIG), "config.json hf_quant_config.json");
}

#[test]
fn a_model_that_cannot_be_run_is_refused_before_its_weights() {
    let scene = Scene::new(with(chat_model(), CONFIG, r#"{"model_type": "mamba"}"#));
    assert_fails(scene.fetch(), "mamba");
    assert_eq!(scene.mock.take_downloads(), CONFIG);
    assert_fails(locate("tiny/typo", Needs::ALL, &scene.options()), "there is no folder tiny/typo");
}

#[test]
fn what_no_gpu_can_run_is_fetched_only_for_the_cpu() {
    let config = String::from_utf8(chat_model()[CONFIG].clone()).unwrap();
    let odd_heads = config.replace(r#""head_dim": 16"#, r#""head_dim": 6"#);
    let scene = Scene::new(with(chat_model(), CONFIG, odd_heads));
    let on = |device| locate(ID, ONLY_WEIGHTS, &scene.options().with_device(device));
    assert!(matches!(on(DeviceChoice::Cuda(0)), Err(Error::Gpu(_))));
    assert_eq!(scene.mock.take_downloads(), CONFIG);
    on(DeviceChoice::Cpu).unwrap();
    assert_eq!(scene.mock.take_downloads(), WEIGHTS);
}

#[test]
fn a_missing_file_is_named() {
    for file in [CONFIG, "tokenizer.json", WEIGHTS] {
        let mut files = chat_model();
        files.remove(file);
        assert_fails(Scene::new(files).fetch(), file);
    }
    let (shard, mut files) = ("model-00002-of-00003.safetensors", files_of(SHARDED));
    files.remove(shard);
    assert_fails(locate(ID, ONLY_WEIGHTS, &Scene::new(files).options()), shard);
}

#[test]
fn an_index_cannot_name_a_file_outside_the_model() {
    for name in ["../other.safetensors", "/other.safetensors"] {
        let index = format!(r#"{{"weight_map": {{"lm_head.weight": "{name}"}}}}"#);
        let scene = Scene::new(with(files_of(SHARDED), INDEX, index));
        assert_fails(locate(ID, ONLY_WEIGHTS, &scene.options()), "outside the model's folder");
    }
}
