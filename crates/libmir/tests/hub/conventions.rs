//! Updates, revisions, tokens, and what happens without the Hub.

use std::fs;
use std::time::Duration;

use libmir::{Hub, Needs, locate};

use crate::mock::Fault::{Silence, Status};
use crate::mock::TOKEN;
use crate::support::{
    CONFIG, FILES, ID, Scene, TEMPLATE, WEIGHTS, assert_fails, assert_whole, chat_model, with,
};

#[test]
fn a_cached_model_costs_one_request_and_follows_its_branch() {
    let scene = Scene::new(with(chat_model(), TEMPLATE, "old"));
    scene.fetch().unwrap();
    scene.mock.take_requests();
    scene.fetch().unwrap();
    assert_eq!(scene.mock.take_requests().len(), 1);

    scene.mock.publish("main", chat_model());
    assert_whole(scene.fetch());
    assert_eq!(scene.mock.take_downloads(), TEMPLATE);
    assert_whole(scene.fetch_offline());
}

#[test]
fn the_cache_stands_in_after_one_failed_request() {
    let scene = Scene::new(chat_model());
    scene.fetch().unwrap();
    for fault in [Status(503, ""), Status(429, ""), Status(401, ""), Status(200, ""), Silence] {
        scene.mock.take_requests();
        scene.mock.spoil("HEAD", CONFIG, [fault]);
        assert_whole(scene.fetch_from(scene.hub().with_timeout(Duration::from_secs(1))));
        assert_eq!(scene.mock.take_requests().len(), 1);
        assert!(scene.take_heard().notes[0].starts_with("using the cached tiny/model"));
    }
}

#[test]
fn an_update_that_fails_leaves_the_cached_commit_in_use() {
    let scene = Scene::new(chat_model());
    scene.fetch().unwrap();
    scene.mock.publish("main", with(with(chat_model(), TEMPLATE, "new"), WEIGHTS, "new"));
    scene.mock.spoil("GET", WEIGHTS, [Status(410, "")]);
    assert_whole(scene.fetch());
    assert!(scene.take_heard().notes[0].contains("410"));
    assert_whole(scene.fetch_offline());
}

#[test]
fn offline_nothing_is_asked() {
    let scene = Scene::new(chat_model());
    assert_fails(scene.fetch_offline(), "HF_HUB_OFFLINE");
    let mut partial = chat_model();
    partial.remove(WEIGHTS);
    let folder = scene.plant(&partial);
    assert_fails(scene.fetch_offline(), "model.safetensors is not in the cache");
    fs::write(folder.join(WEIGHTS), &chat_model()[WEIGHTS]).unwrap();
    assert_whole(scene.fetch_offline());
    assert!(scene.mock.take_requests().is_empty());
}

#[test]
fn a_revision_is_a_branch_or_a_commit() {
    let scene = Scene::new(with(chat_model(), TEMPLATE, "main"));
    let commit = scene.mock.publish("refs/pr/1", chat_model());
    let at = |revision: &str| locate(ID, Needs::ALL, &scene.options().with_revision(revision));
    assert_whole(at("refs/pr/1"));
    assert_eq!(fs::read_to_string(scene.root().join("refs/refs/pr/1")).unwrap(), commit);
    assert_eq!(fs::read(scene.fetch().unwrap().join(TEMPLATE)).unwrap(), b"main");

    scene.mock.take_requests();
    assert_whole(at(&commit));
    for outside in ["../../x", "/x", ""] {
        assert_fails(at(outside), "no revision");
    }
    assert!(scene.mock.take_requests().is_empty());
    assert_fails(at("v2"), "no revision `v2`");
    assert_fails(locate(".", Needs::ALL, &scene.options().with_revision("v2")), "is a folder");
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let scene = Scene::new(chat_model());
    scene.mock.state().needs_token = true;
    assert_fails(scene.fetch(), "HF_TOKEN");
    assert_fails(scene.fetch_from(scene.hub().with_token("expired")), "HF_TOKEN");
    assert_fails(scene.fetch_from(scene.hub().with_token("two\nlines")), "HF_TOKEN is invalid");
    assert_eq!(scene.mock.take_requests().len(), 2);

    let hub = scene.hub().with_token(TOKEN);
    assert!(!format!("{hub:?}").contains(TOKEN));
    assert_whole(scene.fetch_from(hub));
    let log = &scene.mock.state().log;
    assert!(log.iter().any(|request| request.at_storage));
    assert!(log.iter().all(|request| request.has_token != request.at_storage), "{log:?}");
}

#[test]
fn a_model_that_is_gated_for_this_user_names_the_token() {
    let scene = Scene::new(chat_model());
    scene.mock.spoil("HEAD", CONFIG, [Status(403, "X-Error-Code: GatedRepo\r\n")]);
    assert_fails(scene.fetch(), "HF_TOKEN");
}

#[test]
fn a_mirror_may_have_etags_of_its_own_and_gain_a_file_later() {
    let scene = Scene::new(chat_model());
    scene.mock.state().is_mirror = true;
    scene.mock.spoil("HEAD", TEMPLATE, [Status(404, "")]);
    assert!(!scene.fetch().unwrap().join(TEMPLATE).exists());
    assert_whole(scene.fetch());
    assert_eq!(scene.mock.take_downloads(), FILES.join(" "));
}

#[test]
fn what_is_no_hub_is_named() {
    let scene = Scene::new(chat_model());
    assert_fails(scene.fetch_from(Hub::new("localhost", scene.cache.path())), "HF_ENDPOINT");
    for (headers, cause) in [
        ("X-Repo-Commit: ../x\r\nETag: \"a\"\r\n", "X-Repo-Commit"),
        ("X-Repo-Commit: a\r\nETag: \"../x\"\r\n", "ETag"),
    ] {
        scene.mock.spoil("HEAD", CONFIG, [Status(200, headers)]);
        assert_fails(scene.fetch(), cause);
    }
    scene.mock.spoil("HEAD", CONFIG, (0..20).map(|_| Status(307, "Location: config.json\r\n")));
    assert_fails(scene.fetch(), "too many redirects");
}
