//! A cache that another tool filled, or spoiled.

use std::fs;

use libmir::Needs;

use crate::mock::Fault::Status;
use crate::support::{
    FILES, Scene, TEMPLATE, WEIGHTS, assert_fails, assert_whole, chat_model, with, zeroed,
};

#[test]
fn each_spoiled_file_is_refused_offline_and_healed_online() {
    for file in FILES {
        let content = &chat_model()[file];
        let page = b"<h1>503</h1>".to_vec();
        for spoiled in [page, content[..content.len() / 2].into(), zeroed(content), Vec::new()] {
            let scene = Scene::new(chat_model());
            scene.plant(&with(chat_model(), file, spoiled));
            assert_fails(scene.fetch_offline(), &format!("the cached {file} is damaged"));
            assert_whole(scene.fetch());
            assert_eq!(scene.mock.take_downloads(), file);
            assert_whole(scene.fetch_offline());
        }
    }
}

#[test]
fn a_spoiled_file_that_cannot_be_healed_is_not_used() {
    let scene = Scene::new(chat_model());
    scene.plant(&with(chat_model(), TEMPLATE, "<h1>503</h1>"));
    scene.mock.spoil("HEAD", TEMPLATE, [Status(404, "")]);
    assert_fails(scene.fetch(), "damaged");
    scene.mock.spoil("GET", TEMPLATE, (0..6).map(|_| Status(503, "")));
    assert_fails(scene.fetch(), "503");
    scene.mock.state().outage = Some(502);
    assert_fails(scene.fetch(), "502");
}

#[test]
fn a_spoiled_blob_does_not_pass_into_a_newer_commit() {
    let scene = Scene::new(chat_model());
    scene.plant(&with(chat_model(), WEIGHTS, zeroed(&chat_model()[WEIGHTS])));
    scene.mock.publish("main", chat_model());
    assert_whole(scene.fetch());
    assert_eq!(scene.mock.take_downloads(), WEIGHTS);
}

#[test]
fn a_missing_file_or_blob_is_fetched() {
    let (scene, mut partial) = (Scene::new(chat_model()), chat_model());
    partial.remove(TEMPLATE);
    scene.plant(&partial);
    fs::remove_file(scene.blob(WEIGHTS)).unwrap();
    assert_whole(scene.fetch());
    assert_eq!(scene.mock.take_downloads(), format!("{TEMPLATE} {WEIGHTS}"));
}

#[test]
fn a_file_is_hashed_once_and_again_when_it_changes() {
    let scene = Scene::new(chat_model());
    scene.plant(&chat_model());
    assert_whole(scene.fetch());
    assert_eq!(Vec::from_iter(scene.take_heard().hashed), FILES);
    assert_whole(scene.fetch().and(scene.fetch_offline()));
    assert!(scene.take_heard().hashed.is_empty());

    fs::write(scene.blob(WEIGHTS), zeroed(&chat_model()[WEIGHTS])).unwrap();
    assert_whole(scene.fetch());
    assert_eq!(Vec::from_iter(scene.take_heard().hashed), [WEIGHTS]);
}

#[test]
fn a_snapshot_that_was_copied_without_its_links_is_checked_too() {
    let scene = Scene::new(chat_model());
    let folder = scene.plant(&Default::default());
    for (file, content) in with(chat_model(), WEIGHTS, zeroed(&chat_model()[WEIGHTS])) {
        fs::write(folder.join(file), content).unwrap();
    }
    assert_whole(scene.fetch());
    assert_eq!(scene.mock.take_downloads(), WEIGHTS);
}

#[test]
fn the_layout_is_that_of_huggingface_hub() {
    let (template, scene) = ("additional_chat_templates/tool_use.jinja", Scene::new(chat_model()));
    let commit = scene.mock.publish("main", with(chat_model(), template, "hello world\n"));
    let folder = libmir::locate("tiny/model", Needs::ALL, &scene.options()).unwrap();
    let root = scene.root();
    assert_eq!(folder, root.join("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), commit);
    assert!(root.join(".no_exist").join(&commit).join("chat_template.json").is_file());

    // From `git hash-object`.
    let etag = "3b18e512dba79e4c8300dd08aeb37f8e728b8dad";
    assert_eq!(fs::read_link(folder.join(template)).unwrap(), *format!("../../../blobs/{etag}"));
    assert!(scene.cache.path().join(format!(".locks/models--tiny--model/{etag}.lock")).is_file());
}
