//! Which paths are a GGUF model, and the parts of a split one.

use std::fs;
use std::path::{Path, PathBuf};

use libmir_models::{Checkpoint, gguf};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Draft, assert_refused, model};

fn part(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("model-{number:05}-of-00003.gguf"))
}

fn split_copy() -> TempDir {
    let (source, copy) = (model("llama-split-f16"), TempDir::new().unwrap());
    for number in 1..=3 {
        fs::copy(part(&source, number), part(copy.path(), number)).unwrap();
    }
    copy
}

#[test]
fn any_part_opens_the_whole_model() {
    let folder = model("llama-split-f16");
    let whole = Checkpoint::open(&folder).unwrap();
    for number in 1..=3 {
        assert_eq!(Checkpoint::open(part(&folder, number)).unwrap().spec(), whole.spec());
    }
}

#[test]
fn a_missing_or_truncated_part_is_named() {
    let folder = split_copy();
    let last = part(folder.path(), 3);
    fs::write(&last, &fs::read(&last).unwrap()[..2000]).unwrap();
    assert_refused(Checkpoint::open(&folder), "model-00003-of-00003.gguf is truncated");
    for number in [3, 1] {
        let missing = part(folder.path(), number);
        fs::remove_file(&missing).unwrap();
        assert_refused(Checkpoint::open(&folder), &format!("cannot read {}", missing.display()));
    }
}

#[test]
fn parts_must_be_what_their_names_say() {
    let folder = split_copy();
    let [first, second, third] = [1, 2, 3].map(|number| part(folder.path(), number));
    assert_refused(Draft::of(&first).open(), "its name must end in -00001-of-00003.gguf");

    let miscounted = Draft::of(&first).with_keys(&json!({ "split.tensors.count": 99 }));
    fs::write(&first, miscounted.0).unwrap();
    assert_refused(Checkpoint::open(&first), "it announces 99 tensors");
    fs::copy(&second, &third).unwrap();
    assert_refused(Checkpoint::open(&first), "it is part 2 of 3");
    fs::write(&third, Draft::of(&second).with_keys(&json!({ "split.no": 2 })).0).unwrap();
    assert_refused(Checkpoint::open(&first), "an earlier part has tensor");
}

#[test]
fn a_file_needs_no_extension_and_a_folder_one_model() {
    let folder = TempDir::new().unwrap();
    let add = |name| fs::copy(model("qwen3").join("model.gguf"), folder.path().join(name)).unwrap();
    for name in ["sha256-0123", "a.gguf", "mmproj-F16.gguf"] {
        add(name);
    }
    for path in [&folder.path().join("sha256-0123"), folder.path()] {
        assert_eq!(Checkpoint::open(path).unwrap().spec().family, "qwen3");
    }
    add("b.gguf");
    assert_refused(Checkpoint::open(&folder), "name one of them: a.gguf, b.gguf");
}

#[test]
fn a_folder_with_a_config_is_no_gguf_model() {
    let folder = TempDir::new().unwrap();
    for file in ["llama/config.json", "llama/model.safetensors", "gguf-qwen3/model.gguf"] {
        let source = Path::new("../../fixtures/models").join(file);
        fs::copy(&source, folder.path().join(source.file_name().unwrap())).unwrap();
    }
    assert_eq!(Checkpoint::open(&folder).unwrap().spec().family, "llama");
    assert!(!gguf::is_file(&folder.path().join("model.safetensors")));
}

#[test]
fn only_the_usual_numbers_make_a_part() {
    for name in ["é", "a-1-of-2.gguf", "a-00001-of-00000.gguf", "a-0000x-of-00002.gguf"] {
        assert_eq!(Vec::from_iter(gguf::parts(name)), [name]);
    }
}
