//! A damaged model is refused or runs: it never panics or hangs.
//!
//! The seed is fixed. `PROPTEST_CASES=20000` searches further.

use std::error::Error;
use std::fs;
use std::path::Path;

use libmir_models::Checkpoint;
use libmir_models::text::{Chat, TextModel};
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::{Engine, EngineOptions, RequestOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::drafting::{DRAFTERS, Oracle};
use crate::support::{MODELS, copy_of, options};

const TEXT: &str = "../../fixtures/text";
const TEMPLATES: [&str; 3] = ["dialect", "tojson", "turns"];
const TEXT_FILES: [(&str, &str); 5] = [
    ("byte-level", "generation_config.json"),
    ("byte-level", "tokenizer_config.json"),
    ("byte-level", "tokenizer.json"),
    ("byte-fallback", "tokenizer_config.json"),
    ("byte-fallback", "tokenizer.json"),
];

/// A change to one value of a JSON document.
#[derive(Clone, Debug)]
struct Mutation {
    /// A child at each level, as deep as the document goes. Unlike a choice among all values, this
    /// finds the few settings beside a long vocabulary.
    path: Vec<Index>,
    change: Change,
}

#[derive(Clone, Debug)]
enum Change {
    Remove,
    Replace(Value),
    /// Of a number or a length.
    Scale(f64),
    CopySibling(Index),
}

impl Mutation {
    fn apply(&self, mut parent: &mut Value) {
        for (depth, index) in self.path.iter().enumerate() {
            let mut siblings = children(parent);
            if siblings.is_empty() {
                return;
            }
            let at = index.index(siblings.len());
            if depth + 1 == self.path.len() || children(siblings[at]).is_empty() {
                return self.change.apply(parent, at);
            }
            parent = children(parent).swap_remove(at);
        }
    }
}

impl Change {
    fn apply(&self, parent: &mut Value, at: usize) {
        let mut values = children(parent);
        match (self, &mut *values[at]) {
            (Self::Replace(new), value) => *value = new.clone(),
            (Self::CopySibling(other), _) => {
                *values[at] = values[other.index(values.len())].clone()
            }
            (Self::Scale(factor), Value::Number(number)) => {
                *number = ((number.as_f64().unwrap() * factor) as u64).into();
            }
            (Self::Scale(factor), Value::Array(items)) => {
                let len = (items.len() as f64 * factor) as usize;
                *items = items.iter().cycle().take(len).cloned().collect();
            }
            (Self::Scale(_), Value::Bool(flag)) => *flag = !*flag,
            _ => match parent {
                Value::Array(items) => drop(items.remove(at)),
                Value::Object(members) => {
                    let key = members.keys().nth(at).unwrap().clone();
                    members.shift_remove(&key);
                }
                _ => unreachable!("only those have children"),
            },
        }
    }
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    }
}

fn mutations() -> impl Strategy<Value = Vec<Mutation>> {
    let awkward = json!([
        null, true, 0, 1, -1, 3, 0.5, 1e-40, 1e300, 65_537, u32::MAX, u64::MAX, "", "é", "re:(",
        "U8", "I32", "F16", "F32", "F8_E4M3", [], [0], [[]], {}, { "": {} }
    ]);
    let change = prop_oneof![
        Just(Change::Remove),
        select(awkward.as_array().unwrap().clone()).prop_map(Change::Replace),
        select(vec![0.25, 0.5, 0.99, 1.5, 2.0]).prop_map(Change::Scale),
        any::<Index>().prop_map(Change::CopySibling),
    ];
    let mutation = (vec(any::<Index>(), 1..8), change);
    vec(mutation.prop_map(|(path, change)| Mutation { path, change }), 1..3)
}

fn mutated(json: &[u8], mutations: &[Mutation]) -> Vec<u8> {
    let mut document = serde_json::from_slice(json).unwrap();
    mutations.iter().for_each(|mutation| mutation.apply(&mut document));
    document.to_string().into()
}

fn edit(path: impl AsRef<Path>, edit: impl FnOnce(&[u8]) -> Vec<u8>) {
    fs::write(&path, edit(&fs::read(&path).unwrap())).unwrap();
}

/// Each `MODEL/FILE` among the fixtures whose file's name is `wanted`.
fn model_files(wanted: fn(&str) -> bool) -> impl Strategy<Value = (String, String)> {
    let names = |folder: &str| {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
    };
    let files = names(MODELS).flat_map(|model| {
        let files = names(&format!("{MODELS}/{model}")).filter(|file| wanted(file));
        files.map(move |file| (model.clone(), file))
    });
    let mut files = Vec::from_iter(files);
    files.sort();
    select(files)
}

fn generate(folder: &Path) -> Result<(), Box<dyn Error>> {
    answer(&Checkpoint::open(folder)?, 2)
}

fn answer(checkpoint: &Checkpoint, tokens: usize) -> Result<(), Box<dyn Error>> {
    let session = ReferenceSession::new(&ReferenceModel::load(checkpoint, |_, _| {})?, options())?;
    let mut engine = Engine::new(session, EngineOptions::new().with_draft_length(2))?;
    engine.submit([1, 2, 3].as_slice(), RequestOptions::new().with_max_tokens(tokens))?;
    assert_eq!(engine.run()?.len(), 1);
    Ok(())
}

fn converse(folder: &Path) -> Result<(), Box<dyn Error>> {
    let text = TextModel::open(folder)?;
    let mut chat = Chat::new().with_message("system", "Be brief.").with_message("user", "Hi 🦀");
    chat.tools = Some(vec![json!({ "name": "sum", "parameters": { "terms": [1, 2.5] } })]);
    let (tokenizer, prompt) = (text.tokenizer(), text.encode_chat(&chat)?);
    let mut detokenizer = tokenizer.detokenizer(&prompt)?;
    for token in tokenizer.encode(" Héllo, 世界")? {
        detokenizer.push(token)?;
    }
    Ok(detokenizer.finish().map(drop)?)
}

/// A refusal must say something, and not flood the terminal.
fn check(outcome: Result<(), Box<dyn Error>>) -> Result<(), TestCaseError> {
    if let Err(error) = outcome {
        prop_assert!((10..2000).contains(&error.to_string().len()), "{error}");
    }
    Ok(())
}

#[test]
fn the_undamaged_fixtures_run() {
    generate(&Path::new(MODELS).join("llama")).unwrap();
    for (model, _) in TEXT_FILES {
        converse(&Path::new(TEXT).join(model)).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_settings(
        (model, file) in model_files(|file| file.ends_with(".json")),
        mutations in mutations(),
    ) {
        let folder = copy_of(Path::new(MODELS).join(model));
        edit(folder.path().join(file), |json| mutated(json, &mutations));
        check(generate(folder.path()))?;
        check(Checkpoint::random(&folder, 0).map(drop).map_err(Into::into))?;
    }

    #[test]
    fn damaged_drafters(name in select(&DRAFTERS), mutations in mutations()) {
        let Oracle { folder, target, .. } = Oracle::open(name);
        prop_assume!(folder.join("config.json").exists());
        let folder = copy_of(folder);
        edit(folder.path().join("config.json"), |json| mutated(json, &mutations));
        let checkpoint = Checkpoint::open(target).unwrap().with_drafter(&folder);
        check(checkpoint.map_err(Into::into).and_then(|checkpoint| answer(&checkpoint, 5)))?;
    }

    #[test]
    fn damaged_tensor_headers(
        (model, file) in model_files(|file| file.starts_with("model") && file.ends_with("tensors")),
        mutations in mutations(),
    ) {
        let folder = copy_of(Path::new(MODELS).join(model));
        edit(folder.path().join(file), |bytes| {
            let (length, rest) = bytes.split_first_chunk().unwrap();
            let (header, data) = rest.split_at(usize::from_le_bytes(*length));
            let header = mutated(header, &mutations);
            [&header.len().to_le_bytes()[..], &header, data].concat()
        });
        check(generate(folder.path()))?;
    }

    #[test]
    fn damaged_tensor_bytes(
        (model, file) in model_files(|file| file.starts_with("model") && file.ends_with("tensors")),
        start: Index,
        noise in vec(any::<u8>(), 1..2000),
    ) {
        let folder = copy_of(Path::new(MODELS).join(model));
        edit(folder.path().join(file), |bytes| {
            let start = start.index(bytes.len() - noise.len());
            [&bytes[..start], &noise, &bytes[start + noise.len()..]].concat()
        });
        check(generate(folder.path()))?;
    }

    #[test]
    fn damaged_text_settings((model, file) in select(&TEXT_FILES), mutations in mutations()) {
        let folder = copy_of(Path::new(TEXT).join(model));
        edit(folder.path().join(file), |json| mutated(json, &mutations));
        check(converse(folder.path()))?;
    }

    /// Each swap overwrites a word or a mark with another of the template's.
    #[test]
    fn damaged_templates(name in select(&TEMPLATES), swaps in vec(any::<[Index; 2]>(), 1..4)) {
        let source = fs::read_to_string(format!("{TEXT}/templates/{name}.jinja")).unwrap();
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let mut words = Vec::from_iter(source.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)));
        for [target, other] in swaps {
            *target.get_mut(&mut words) = *other.get(&words);
        }
        let folder = copy_of(Path::new(TEXT).join("byte-level"));
        fs::write(folder.path().join("chat_template.jinja"), words.concat()).unwrap();
        check(converse(folder.path()))?;
    }
}
