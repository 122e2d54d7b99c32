//! Damage from a fixed seed must give an error or a model, and take little memory either way.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use libmir_models::text::{Chat, TextModel};
use libmir_models::{Checkpoint, Error};

use crate::support::{Draft, MODELS, assert_refused, sample};

const ROUNDS: usize = 200;
/// A fixture is so small that its description outweighs it. None needs as much as this.
const DESCRIPTION_BYTES: u64 = 1 << 18;
const EXTREMES: [u64; 10] = [0, 1, 2, 31, 1000, 4096, 1 << 20, 1 << 30, 1 << 62, u64::MAX];
/// Behind its name lie a key's value, a list's length, and a tensor's dimensions, type and offset.
const FIELDS: [usize; 6] = [0, 4, 8, 12, 20, 24];

/// Changes one or two places in the first `header` bytes.
fn damaged(mut draft: Draft, header: usize, rng: &mut Rng) -> Draft {
    let ends_name = |&end: &usize| {
        draft.0[end - 6..end].iter().all(u8::is_ascii_graphic) && draft.0[end].is_ascii_control()
    };
    let ends = Vec::from_iter((6..header).filter(ends_name));
    for _ in 0..rng.usize(1..3) {
        let field = (rng.choice(&ends).unwrap() + rng.choice(FIELDS).unwrap()).min(header);
        let extreme = rng.choice(EXTREMES).unwrap().to_le_bytes();
        draft = match rng.u8(..5) {
            0 => draft.with_bytes(rng.usize(..header), &[rng.u8(..)]),
            1 => draft.with_bytes(field, &extreme),
            2 => draft.with_bytes(field, &extreme[..4]),
            _ => draft.with_bytes(field, &[rng.u8(..70)]),
        };
    }
    draft
}

/// Reads the last row of every matrix, and every vector.
fn read(checkpoint: &Checkpoint) {
    for spec in checkpoint.spec().matrices() {
        let (matrix, mut row) = (checkpoint.matrix(spec).unwrap(), vec![0.0; spec.columns]);
        matrix.read_f32(spec.rows - 1..spec.rows, 0..spec.columns, &mut row).unwrap();
    }
    for spec in checkpoint.spec().vectors() {
        assert_eq!(checkpoint.vector(spec).unwrap().len(), spec.len);
    }
}

#[track_caller]
fn assert_readable(error: impl ToString) {
    let error = error.to_string();
    assert!((10..1000).contains(&error.len()) && !error.contains('\n'), "{error}");
}

#[test]
fn damaged_headers_of_models() {
    let files = fs::read_dir(MODELS).unwrap().map(|it| it.unwrap().path().join("model.gguf"));
    let mut outcomes = [0; 2];
    for path in files.filter(|path| path.exists()) {
        let (whole, mut rng) = (Draft::of(&path), Rng::with_seed(1));
        let header = whole.0.windows(4).rposition(|bytes| bytes == b"blk.").unwrap() + 64;
        for round in 0..ROUNDS {
            let (file, mut opened) = (damaged(whole.clone(), header, &mut rng).save(), None);
            let peak = allocation_counter::measure(|| opened = Some(Checkpoint::open(&file)));
            let most = DESCRIPTION_BYTES + whole.0.len() as u64;
            assert!(peak.bytes_max < most, "{path:?}, round {round}: {peak:?}");
            let opened = opened.unwrap();
            outcomes[usize::from(opened.is_ok())] += 1;
            opened.map_or_else(assert_readable, |checkpoint| read(&checkpoint));
        }
    }
    assert!(outcomes.iter().all(|&count| count > ROUNDS), "{outcomes:?}");
}

#[test]
fn damaged_tokenizers() {
    let converse = |path: &Path| {
        let text = TextModel::open(path)?;
        let tokens = text.tokenizer().encode(" Héllo,  世界 <|end|> ꙮ")?;
        text.tokenizer().decode(&tokens)?;
        text.encode_chat(&Chat::new().with_message("user", "Hi"))
    };
    for file in ["chat.gguf", "sentencepiece.gguf", "gemma4.gguf"] {
        let (whole, mut rng) = (Draft::of(sample(file)), Rng::with_seed(2));
        let header = whole.behind("output_norm.weight").unwrap_or(whole.0.len() - 8);
        for _ in 0..ROUNDS / 2 {
            let file = damaged(whole.clone(), header, &mut rng).save();
            converse(file.path()).map_or_else(assert_readable, drop);
        }
    }
}

#[test]
fn a_file_that_ends_anywhere_is_named_as_truncated() {
    let whole = Draft::of_model("qwen3").0;
    for len in (0..3000).step_by(7).chain([whole.len() / 2, whole.len() - 40]) {
        let file = Draft(whole[..len].into()).save();
        let result = Checkpoint::open(&file);
        assert!(
            matches!(&result, Err(Error::Truncated { path, .. }) if path == file.path()),
            "{len}"
        );
        assert_refused(result, &format!("it has {len} bytes"));
    }
}
