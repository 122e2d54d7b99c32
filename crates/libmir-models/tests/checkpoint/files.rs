use std::fs;

use libmir_models::{Checkpoint, Error};
use serde_json::Value;

use crate::support::{
    CONFIG, Folder, INDEX, WEIGHTS, assert_mentions, configured_fixtures, fixture,
};

const SHARD: &str = "model-00002-of-00003.safetensors";

#[test]
fn a_missing_file_is_named() {
    for (model, file) in [("llama", CONFIG), ("llama", WEIGHTS), ("mistral-sharded", SHARD)] {
        let folder = Folder::copy_of(model);
        fs::remove_file(folder.path(file)).unwrap();
        assert_mentions(&folder.refusal(), &[file]);
    }
}

#[test]
fn a_truncated_file_is_told_from_a_damaged_one() {
    let whole = fs::metadata(fixture("llama").join(WEIGHTS)).unwrap().len();
    for length in [0, 5, 100, whole - 1] {
        let folder =
            Folder::copy_of("llama").edit(WEIGHTS, |bytes| bytes[..length as usize].into());
        assert_mentions(&folder.refusal(), &[WEIGHTS, "truncated", &format!("has {length} bytes")]);
    }
    let half = Folder::copy_of("llama").edit(WEIGHTS, |bytes| bytes[..bytes.len() / 2].into());
    assert!(matches!(half.open(), Err(Error::Truncated { expected, .. }) if expected == whole));

    let page = Folder::copy_of("llama").edit(WEIGHTS, |_| "<!DOCTYPE html><html>".into());
    assert_mentions(&page.refusal(), &[WEIGHTS, "not a valid safetensors file"]);
}

#[test]
fn a_git_lfs_pointer_is_recognized() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n";
    for file in [SHARD, INDEX, CONFIG] {
        let folder = Folder::copy_of("mistral-sharded").edit(file, |_| pointer.into());
        assert_mentions(&folder.refusal(), &[file, "git lfs pull"]);
    }
}

#[test]
fn malformed_json_is_named() {
    for (file, text) in [(CONFIG, "{\"model_type\": "), (CONFIG, "[]"), (INDEX, "{}")] {
        let folder = Folder::copy_of("mistral-sharded").edit(file, |_| text.into());
        assert_mentions(&folder.refusal(), &[file, "malformed", "line 1"]);
    }
}

#[test]
fn an_oversized_config_is_not_read_to_its_end() {
    let folder = Folder::copy_of("llama");
    fs::File::create(folder.path(CONFIG)).unwrap().set_len(1 << 30).unwrap();
    assert_mentions(&folder.refusal(), &[CONFIG, "limit of 67108864 bytes"]);
}

#[test]
fn files_saved_on_windows_give_the_same_model() {
    let resave = |bytes| {
        format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into()
    };
    let folder = Folder::copy_of("mistral-sharded").edit(CONFIG, resave).edit(INDEX, resave);
    assert_eq!(
        folder.open().unwrap().spec(),
        Checkpoint::open(fixture("mistral-sharded")).unwrap().spec()
    );
}

#[test]
fn an_index_cannot_leave_its_folder() {
    let other = Folder::copy_of("llama");
    for file in ["../model.safetensors", "a/../../b", other.path(WEIGHTS).to_str().unwrap()] {
        let folder = Folder::copy_of("mistral-sharded")
            .edit_json(INDEX, |index| index["weight_map"]["lm_head.weight"] = file.into());
        assert_mentions(&folder.refusal(), &[file, "outside the model's folder"]);
    }
}

#[test]
fn files_that_the_index_leaves_out_are_ignored() {
    let folder = Folder::copy_of("mistral-sharded");
    for file in ["consolidated.safetensors", WEIGHTS] {
        fs::write(folder.path(file), "not weights").unwrap();
    }
    assert_eq!(folder.open().unwrap().spec().family, "mistral");
}

#[cfg(unix)]
#[test]
fn shards_may_be_links_as_in_the_hugging_face_cache() {
    let (folder, blobs) = (Folder::copy_of("mistral-sharded"), Folder::copy_of("mistral-sharded"));
    fs::remove_file(folder.path(SHARD)).unwrap();
    std::os::unix::fs::symlink(blobs.path(SHARD), folder.path(SHARD)).unwrap();
    assert_eq!(folder.open().unwrap().spec().family, "mistral");
}

#[test]
fn a_whole_file_comes_before_a_stale_index() {
    let folder = Folder::copy_of("llama");
    let stale = fs::read(fixture("mistral-sharded").join(INDEX)).unwrap();
    for index in [&stale[..], b"{}"] {
        fs::write(folder.path(INDEX), index).unwrap();
        assert_eq!(folder.open().unwrap().spec().family, "llama");
    }
}

#[test]
fn shards_that_were_cut_anew_are_found_beside_a_stale_index() {
    let stale = |bytes| String::from_utf8(bytes).unwrap().replace("of-00003", "of-00007").into();
    let folder = Folder::copy_of("mistral-sharded").edit(INDEX, stale);
    assert_eq!(folder.open().unwrap().spec().family, "mistral");
    fs::remove_file(folder.path(SHARD)).unwrap();
    assert_mentions(&folder.refusal(), &["of-00007.safetensors"]);
}

#[test]
fn json_is_read_as_python_writes_it() {
    let with = |model: &str, edit: fn(String) -> String| {
        Folder::copy_of(model).edit(CONFIG, |bytes| edit(String::from_utf8(bytes).unwrap()).into())
    };
    let unused = with("llama", |text| text.replacen('{', r#"{"a": [-Infinity, NaN, 1e400],"#, 1));
    assert_eq!(unused.open().unwrap().spec(), Checkpoint::open(fixture("llama")).unwrap().spec());
    let used = with("llama", |text| {
        text.replace(r#""rms_norm_eps":"#, r#""rms_norm_eps": Infinity, "a":"#)
    });
    assert_mentions(&used.refusal(), &["rms_norm_eps", "a positive number"]);
}

#[test]
fn whole_numbers_may_be_written_as_floats() {
    fn to_floats(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(to_floats),
            Value::Object(members) => members.values_mut().for_each(to_floats),
            _ => *value = value.as_f64().map_or(value.clone(), Value::from),
        }
    }
    for folder in configured_fixtures() {
        let (clean, model) = (Checkpoint::open(&folder).unwrap(), folder.file_name().unwrap());
        let floats = Folder::copy_of(model.to_str().unwrap()).edit_json(CONFIG, to_floats);
        let floats = floats.open().unwrap();
        assert_eq!((floats.spec(), floats.stored_types()), (clean.spec(), clean.stored_types()));
    }
}
