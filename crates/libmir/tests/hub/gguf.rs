//! `OWNER/NAME:TAG`, in a repository of GGUF files.

use std::fs;
use std::path::PathBuf;

use libmir::{DeviceChoice, LoadOptions, Model, Needs, Result, locate};

use crate::mock::{Fault, Files, files_of};
use crate::support::{ID, Scene, assert_fails, with};

const CHOSEN: &str = "tiny-Q4_K_M.gguf";
const OTHERS: [&str; 9] = [
    "README.md",
    "mmproj-F16.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-UD-Q4_K_XL.gguf",
    "tiny.bf16.gguf",
    "tiny_q4_k.gguf",
    "tiny-Q8_0.gguf",
    "other-Q8_0.gguf",
    "../tiny-Q2_K.gguf",
];
const PARTS: [&str; 3] = [
    "F16/model-00001-of-00003.gguf",
    "F16/model-00002-of-00003.gguf",
    "F16/model-00003-of-00003.gguf",
];
/// What the mock calls the request for the list of files.
const LIST: &str = "revision/main";

fn repository() -> Files {
    let split = files_of("../../fixtures/models/gguf-llama-split-f16").into_iter();
    let files = split.map(|(name, content)| (format!("F16/{name}"), content));
    let files = files.chain(OTHERS.map(|name| (name.into(), name.into()))).collect();
    with(files, CHOSEN, fs::read("../../fixtures/gguf/chat.gguf").unwrap())
}

fn fetch(tag: &str, options: &LoadOptions) -> Result<PathBuf> {
    locate(format!("{ID}:{tag}"), Needs::ALL, options)
}

fn offline(scene: &Scene) -> LoadOptions {
    scene.options().with_hub(scene.hub().with_offline(true))
}

#[test]
fn only_the_tagged_file_is_fetched_and_then_costs_one_request() {
    let scene = Scene::new(repository());
    let options = scene.options().with_device(DeviceChoice::Cpu);
    let model = Model::load(format!("{ID}:Q4_K_M"), options).unwrap();
    assert!(model.text().has_chat_template());
    assert_eq!(scene.mock.take_downloads(), CHOSEN);

    assert!(fetch("Q4_K_M", &scene.options()).unwrap().ends_with(CHOSEN));
    assert_eq!(Vec::from_iter(scene.mock.state().log.iter().map(|it| it.file.clone())), [LIST]);
}

#[test]
fn a_tag_is_a_word_of_one_models_name() {
    let scene = Scene::new(repository());
    let cases = [
        ("q4_k_m", CHOSEN),
        ("UD-Q4_K_M", "tiny-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("Q4_K", "tiny_q4_k.gguf"),
        ("BF16", "tiny.bf16.gguf"),
        ("F16", PARTS[0]),
        ("other-Q8_0.gguf", "other-Q8_0.gguf"),
    ];
    for (tag, file) in cases {
        assert!(fetch(tag, &scene.options()).unwrap().ends_with(file), "{tag}");
    }
    assert_fails(fetch("Q8_0", &scene.options()), "fits other-Q8_0.gguf, tiny-Q8_0.gguf");
    let known = "the tag `Q2_K`; it has F16/model-00001-of-00003.gguf, other-Q8_0.gguf";
    assert_fails(fetch("Q2_K", &scene.options()), known);
    assert_fails(scene.fetch(), "as in OWNER/NAME:Q4_K_M");
}

#[test]
fn every_part_is_fetched_and_a_missing_one_is_named() {
    let scene = Scene::new(repository());
    let first = fetch("F16", &scene.options()).unwrap();
    assert_eq!(scene.mock.take_downloads(), PARTS.join(" "));
    assert_eq!(libmir_models::Checkpoint::open(&first).unwrap().spec().family, "llama");
    assert_eq!(fetch("F16", &offline(&scene)).unwrap(), first);

    let mut files = repository();
    files.remove(PARTS[1]);
    assert_fails(fetch("F16", &Scene::new(files).options()), &format!("it has no {}", PARTS[1]));
}

#[test]
fn the_cache_serves_without_the_hub() {
    let scene = Scene::new(repository());
    scene.mock.spoil("GET", LIST, [Fault::Status(503, "")]);
    let file = fetch("Q4_K_M", &scene.options()).unwrap();
    assert_eq!(fetch("Q4_K_M", &offline(&scene)).unwrap(), file);
    assert_fails(fetch("BF16", &offline(&scene)), "the file of `BF16` is not in the cache");

    scene.mock.state().outage = Some(503);
    assert_eq!(fetch("Q4_K_M", &scene.options()).unwrap(), file);
    assert!(scene.take_heard().notes.iter().any(|note| note.contains("may be out of date")));
}

#[test]
fn revisions_are_followed() {
    let scene = Scene::new(repository());
    scene.mock.publish("v2", with(Files::new(), CHOSEN, "newer"));
    let at = |revision| fetch("Q4_K_M", &scene.options().with_revision(revision));
    assert_eq!(fs::read(at("v2").unwrap()).unwrap(), b"newer");
    assert_fails(at("v3"), "it has no revision `v3`");
}

#[test]
fn what_cannot_be_listed_or_is_no_id_is_said() {
    let scene = Scene::new(repository());
    let find = |source| locate(source, Needs::ALL, &scene.options());
    assert_fails(find("tiny/model:"), "looks like owner/name");
    assert_fails(find("typo.gguf"), "there is no file typo.gguf");
    assert!(scene.mock.state().log.is_empty());
    scene.mock.spoil("GET", LIST, [Fault::Status(404, "")]);
    assert_fails(fetch("Q4_K_M", &scene.options()), "no such model with a list of files");
}
