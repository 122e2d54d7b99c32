use libmir_models::{Checkpoint, StoredType};
use safetensors::Dtype;

use crate::support::{CONFIG, Folder, assert_mentions, fixture};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

#[test]
fn a_missing_tensor_is_named() {
    for name in [HEAD, DOWN, "model.layers.0.self_attn.v_proj.bias", "model.norm.weight"] {
        let folder = Folder::copy_of("llama-biases-f16").without_tensor(name);
        assert_mentions(&folder.refusal(), &[name, "missing"]);
    }
}

#[test]
fn a_wrong_shape_is_named_with_the_right_one() {
    let folder = Folder::copy_of("llama").edit_tensor(DOWN, |tensor| tensor.shape.reverse());
    assert_mentions(&folder.refusal(), &[DOWN, "has shape [96, 64]", "implies [64, 96]"]);
    let folder = Folder::copy_of("llama")
        .edit_tensor("model.norm.weight", |tensor| tensor.shape = vec![1, 1, 64]);
    assert_mentions(&folder.refusal(), &["has shape [1, 1, 64]", "implies [64]"]);
}

#[test]
fn a_wrong_type_is_named() {
    let folder = Folder::copy_of("llama")
        .edit_tensor(DOWN, |tensor| (tensor.dtype, tensor.shape) = (Dtype::U32, vec![64, 48]));
    assert_mentions(&folder.refusal(), &[DOWN, "type U32", "BF16, F16 or F32"]);
}

#[test]
fn a_tied_head_is_the_embedding_under_either_name() {
    for (missing, stored) in [(HEAD, EMBEDDING), (EMBEDDING, HEAD)] {
        let checkpoint =
            Folder::copy_of("llama-stored-head").without_tensor(missing).open().unwrap();
        assert!(checkpoint.spec().has_tied_head());
        assert_eq!(checkpoint.spec().head.name, stored);
    }
}

#[test]
fn a_model_that_was_saved_without_its_head_gives_only_hidden_states() {
    let folder = Folder::copy_of("llama-biases-f16").without_tensor(HEAD).edit_tensors(|tensors| {
        tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("model.", ""));
    });
    let folder =
        folder.edit_json(CONFIG, |config| config["architectures"][0] = "LlamaModel".into());
    let plan = folder.open().unwrap().plan(&Default::default()).unwrap();
    assert_mentions(&plan.limits().check_head().unwrap_err().to_string(), &["without its head"]);
}

#[test]
fn a_stored_head_wins_over_the_tie_flag() {
    let checkpoint = Checkpoint::open(fixture("llama-stored-head")).unwrap();
    assert_eq!(
        [&checkpoint.spec().embedding.name, &checkpoint.spec().head.name],
        [EMBEDDING, HEAD]
    );
}

#[test]
fn conflicting_tie_flags_tie_a_head_that_is_not_stored() {
    let open = |outer: bool, inner: bool| {
        Folder::copy_of("gemma3-multimodal")
            .edit_json(CONFIG, |config| {
                config["tie_word_embeddings"] = outer.into();
                config["text_config"]["tie_word_embeddings"] = inner.into();
            })
            .open()
    };
    assert!(open(true, false).unwrap().spec().has_tied_head());
    assert!(open(false, true).unwrap().spec().has_tied_head());
    assert_mentions(&open(false, false).unwrap_err().to_string(), &[HEAD, "missing"]);
}

#[test]
fn a_multimodal_decoder_is_found_in_the_newer_layout() {
    let folder = Folder::copy_of("gemma3-multimodal").edit_tensors(|tensors| {
        for tensor in tensors {
            tensor.name = tensor.name.replace("language_model.model.", "model.language_model.");
        }
    });
    assert_eq!(folder.open().unwrap().spec().head.name, "model.language_model.embed_tokens.weight");
}

#[test]
fn the_defaults_of_a_sparse_config_are_checked_against_the_tensors() {
    let folder = Folder::copy_of("gemma3-multimodal").edit_json(CONFIG, |config| {
        config["text_config"].as_object_mut().unwrap().remove("head_dim");
    });
    assert_mentions(&folder.refusal(), &["q_proj.weight", "[128, 32]", "[2048, 32]"]);
}

#[test]
fn stored_types_are_counted_tensor_by_tensor() {
    let folder = Folder::copy_of("llama").edit_tensor(HEAD, |tensor| {
        (tensor.dtype, tensor.bytes) = (Dtype::F32, tensor.bytes.repeat(2))
    });
    let checkpoint = folder.open().unwrap();
    let (head, all) = (128 * 64, checkpoint.spec().parameter_count());
    assert_eq!(
        checkpoint.stored_types(),
        [(StoredType::Bf16, all - head), (StoredType::F32, head)].into()
    );
    assert_eq!(checkpoint.stored_bytes(), 2 * all + 2 * head);
}

#[test]
fn only_a_wrong_configuration_leaves_tensors_unused() {
    for entry in std::fs::read_dir(fixture("")).unwrap() {
        let folder = entry.unwrap().path();
        assert_eq!(Checkpoint::open(&folder).unwrap().ignored_tensors(), [""; 0], "{folder:?}");
    }
    let shortened =
        Folder::copy_of("llama").edit_json(CONFIG, |config| config["num_hidden_layers"] = 1.into());
    let checkpoint = shortened.open().unwrap();
    let ignored = checkpoint.ignored_tensors();
    assert_eq!((ignored.len(), ignored[0]), (9, "model.layers.1.input_layernorm.weight"));
}
