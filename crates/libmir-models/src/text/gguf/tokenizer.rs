//! Builds the tokenizer that a file was converted from.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::merges;
use super::splitting::Splitting;
use super::vocabulary::Vocabulary;
use crate::file::malformed;
use crate::{Result, gguf::Metadata};

const MODEL: &str = "tokenizer.ggml.model";
/// SentencePiece's spelling of a space.
const SPACE: &str = "\u{2581}";
/// The added tokens of this architecture and tokenizer swallow the blanks behind them, which no key says.
const STRIPPING: [&str; 2] = ["phi3", "llama"];
const NEVER_STRIPPING: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// What differs from one kind of tokenizer to another.
struct Recipe {
    model: BpeBuilder,
    /// The stages around the model, as `tokenizer.json` has them.
    stages: Value,
    /// Whether texts start with BOS if the file does not say.
    adds_bos: bool,
}

/// The tokenizer, and the spellings of its tokens by role.
pub(in crate::text) fn tokenizer(
    metadata: &Metadata,
) -> Result<(Tokenizer, BTreeMap<String, String>)> {
    let keys = &metadata.values;
    let recipe = match keys.text(MODEL)? {
        Some("gpt2") => byte_level,
        Some("llama") => sentence_piece,
        Some("gemma4") => gemma4,
        _ => return Err(keys.unsupported(MODEL, "tokenizers: gpt2, llama, gemma4")),
    };
    let vocabulary = Vocabulary::read(metadata)?;
    let Recipe { model, stages, adds_bos } = recipe(metadata, &vocabulary)?;
    let around = |role, usual| -> Result<_> {
        let is_added = keys.flag(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(usual);
        Ok(vocabulary.with_role(role)?.filter(|_| is_added))
    };
    let frame = [around("bos", adds_bos)?, around("eos", false)?];
    let strips = [keys.text("general.architecture")?, keys.text(MODEL)?] == STRIPPING.map(Some);
    let added = vocabulary.added().map(|token| {
        let is_exempt = NEVER_STRIPPING.contains(&token.content.as_str());
        token.rstrip(strips && !is_exempt)
    });
    let tokenizer = assemble(model, &stages, frame, added)
        .map_err(|error| malformed(&metadata.path, format!("its tokenizer fails: {error}")))?;
    Ok((tokenizer, vocabulary.named()?))
}

fn byte_level(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Recipe> {
    let splitting = Splitting::of(&metadata.values)?;
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let cuts = splitting.patterns().map(|regex| {
        json!({ "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false })
    });
    let steps = Vec::from_iter(cuts.chain([bytes.clone()]));
    let model = BPE::builder()
        .vocab_and_merges(vocabulary.ids.clone(), merges::listed(metadata, vocabulary)?)
        .ignore_merges(splitting.is_like_llama3);
    let stages = json!({
        "normalizer": splitting.composes.then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes,
    });
    Ok(Recipe { model, stages, adds_bos: splitting.is_like_llama3 })
}

fn sentence_piece(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Recipe> {
    let has_prefix = metadata.values.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    characters(vocabulary, merges::scored(metadata, vocabulary)?, has_prefix)
}

fn gemma4(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Recipe> {
    characters(vocabulary, merges::listed(metadata, vocabulary)?, false)
}

/// Merges characters, and spells those that it lacks in bytes. With a prefix, a space goes before each
/// stretch of text.
fn characters(
    vocabulary: &Vocabulary,
    merges: Vec<(String, String)>,
    has_prefix: bool,
) -> Result<Recipe> {
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders =
        vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if has_prefix {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": SPACE }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let mut model = BPE::builder().vocab_and_merges(vocabulary.ids.clone(), merges);
    if let Some((unknown, _)) = vocabulary.with_role("unknown")? {
        model = model.unk_token(unknown.into()).fuse_unk(true);
    }
    let stages = json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
    });
    Ok(Recipe { model: model.byte_fallback(true), stages, adds_bos: true })
}

/// `frame` has the tokens that go before a text and behind it.
fn assemble(
    model: BpeBuilder,
    stages: &Value,
    frame: [Option<(&str, u32)>; 2],
    added: impl Iterator<Item = AddedToken>,
) -> tokenizers::Result<Tokenizer> {
    let (mut pieces, mut framing) = (vec!["$A"], Vec::new());
    for (token, (name, is_first)) in frame.into_iter().zip([("first", true), ("last", false)]) {
        if let Some((spelling, id)) = token {
            pieces.insert(if is_first { 0 } else { pieces.len() }, name);
            framing.push(SpecialToken::new(name.into(), vec![id], vec![spelling.into()])?);
        }
    }
    let framer =
        TemplateProcessing::builder().try_single(pieces)?.special_tokens(framing).build()?;

    let mut tokenizer = Tokenizer::new(model.build()?);
    tokenizer
        .with_normalizer(Option::<NormalizerWrapper>::deserialize(&stages["normalizer"])?)?
        .with_pre_tokenizer(Option::<PreTokenizerWrapper>::deserialize(&stages["pre_tokenizer"])?)
        .with_decoder(Option::<DecoderWrapper>::deserialize(&stages["decoder"])?)
        .with_post_processor(Some(framer))
        .add_tokens(added)?;
    Ok(tokenizer)
}
