//! Nothing enters the cache that is not the file, and a failure that passes is outlived.

use std::sync::mpsc::channel;
use std::time::Duration;
use std::{fs, thread};

use libmir::{FileStage, Needs, Progress, locate};

use crate::mock::Fault::{Body, Cut, IgnoreRange, Stall, Status, Wait};
use crate::support::{
    CONFIG, FILES, ID, Scene, TEMPLATE, WEIGHTS, assert_fails, assert_whole, chat_model, zeroed,
};

fn offsets(scene: &Scene, file: &str) -> Vec<usize> {
    let requests = scene.mock.take_requests().into_iter();
    requests.filter(|it| it.method == "GET" && it.file == file).map(|it| it.offset).collect()
}

#[test]
fn what_is_not_the_file_is_never_cached() {
    for file in [TEMPLATE, WEIGHTS] {
        let content = &chat_model()[file];
        let faults: [(&dyn Fn() -> _, _); 6] = [
            (&|| Status(503, ""), "503 Service Unavailable"),
            (&|| Status(404, ""), "404 Not Found"),
            (&|| Status(200, ""), "12 bytes were offered"),
            (&|| Body(content[..content.len() / 2].into()), "bytes were offered"),
            (&|| Body(zeroed(content)), "checksum"),
            (&|| Cut(0), "broke off"),
        ];
        for (fault, cause) in faults {
            let scene = Scene::new(chat_model());
            scene.mock.spoil("GET", file, (0..20).map(|_| fault()));
            assert_fails(scene.fetch(), cause);
            assert!(!scene.blob(file).exists() && scene.fetch_offline().is_err(), "{cause}");
            scene.mock.spoil("GET", file, []);
            assert_whole(scene.fetch());
        }
    }
}

#[test]
fn failures_that_pass_are_retried() {
    let (scene, weights) = (Scene::new(chat_model()), &chat_model()[WEIGHTS]);
    let statuses = || [408, 429, 500, 502, 503].map(|status| Status(status, ""));
    scene.mock.spoil("HEAD", CONFIG, statuses());
    scene.mock.spoil("HEAD", "tokenizer.json", statuses());
    scene.mock.spoil("GET", TEMPLATE, statuses());
    scene.mock.spoil("GET", WEIGHTS, [Body(zeroed(weights)), Status(504, "")]);
    assert_whole(scene.fetch());
}

#[test]
fn retries_end_and_a_lasting_refusal_gets_none() {
    for (status, headers, requests) in [
        (503, "", 6),
        (410, "", 1),
        (429, "Retry-After: 86400\r\n", 1),
        (429, "RateLimit: \"resolvers\";r=0;t=86400\r\n", 1),
    ] {
        let scene = Scene::new(chat_model());
        scene.mock.spoil("GET", TEMPLATE, (0..20).map(|_| Status(status, headers)));
        assert_fails(scene.fetch(), &format!("{TEMPLATE}: the server answers {status}"));
        assert_eq!(offsets(&scene, TEMPLATE).len(), requests);
    }
}

#[test]
fn an_optional_file_that_cannot_be_asked_for_is_not_taken_as_absent() {
    let scene = Scene::new(chat_model());
    scene.mock.spoil("HEAD", TEMPLATE, (0..6).map(|_| Status(503, "")));
    assert_fails(scene.fetch(), TEMPLATE);
    assert_whole(scene.fetch());
}

#[test]
fn a_stalled_body_is_resumed() {
    let scene = Scene::new(chat_model());
    scene.mock.spoil("GET", WEIGHTS, [Stall(1000)]);
    assert_whole(scene.fetch_from(scene.hub().with_timeout(Duration::from_secs(1))));
    assert_eq!(offsets(&scene, WEIGHTS), [0, 1000]);
}

#[test]
fn a_download_that_advances_may_break_any_number_of_times() {
    let scene = Scene::new(chat_model());
    scene.mock.spoil("GET", WEIGHTS, (0..12).map(|_| Cut(100)));
    assert_whole(scene.fetch());
    assert_eq!(offsets(&scene, WEIGHTS), Vec::from_iter((0..=1200).step_by(100)));
}

#[test]
fn a_server_that_cannot_resume_starts_again() {
    for refusal in [IgnoreRange, Status(416, "")] {
        let scene = Scene::new(chat_model());
        scene.mock.spoil("GET", WEIGHTS, [Cut(100), refusal]);
        assert_whole(scene.fetch());
    }
}

#[test]
fn the_next_run_resumes_what_was_left_unless_that_is_wrong() {
    let scene = Scene::new(chat_model());
    scene.mock.spoil("GET", WEIGHTS, [Cut(100), Status(410, "")]);
    assert_fails(scene.fetch(), "410");
    scene.mock.take_requests();
    assert_whole(scene.fetch());
    assert_eq!(offsets(&scene, WEIGHTS), [100]);

    let scene = Scene::new(chat_model());
    fs::create_dir_all(scene.root().join("blobs")).unwrap();
    fs::write(scene.blob(WEIGHTS).with_extension("incomplete"), "<h1>503</h1>").unwrap();
    assert_whole(scene.fetch());
    assert_eq!(offsets(&scene, WEIGHTS), [12, 0]);
}

#[test]
fn two_that_start_together_share_each_download() {
    let scene = Scene::new(chat_model());
    // The weights do not arrive until one of the two waits for the other.
    let (release, released) = channel();
    scene.mock.spoil("GET", WEIGHTS, [Wait(released)]);
    let options = scene.options().with_progress(move |progress| {
        if progress == (Progress::File { name: WEIGHTS, stage: FileStage::Waiting }) {
            release.send(()).unwrap();
        }
    });
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_whole(locate(ID, Needs::ALL, &options)));
        }
    });
    assert_eq!(scene.mock.take_downloads(), FILES.join(" "));
}
