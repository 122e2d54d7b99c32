use std::fs;

use libmir_models::{Checkpoint, Image, images::ImageProcessor};
use serde_json::{Value, json};

use crate::{FOLDER, assert_refused, file, pictures, processor};

const PLACEHOLDER: u32 = 5;

#[test]
#[cfg(feature = "text")]
fn a_chat_with_image_parts_gives_the_tokens_of_transformers() {
    use libmir_models::text::{Chat, TextModel};

    let (text, image) = (|text| json!({"type": "text", "text": text}), json!({"type": "image"}));
    let parts = [text("a b c d e"), image.clone(), text("f g"), image, text("h i j k l m n o")];
    let mut chat = Chat::new();
    chat.messages.push(json!({"role": "user", "content": parts}));
    let tokens = TextModel::open(FOLDER).unwrap().encode_chat(&chat).unwrap();
    let prompt = processor().prompt(&tokens, &pictures()).unwrap();
    assert_eq!(prompt.tokens, bytemuck::pod_collect_to_vec::<_, u32>(&crate::expected("tokens")));
    assert!(prompt.spans.iter().map(|span| span.positions()).eq([8..68, 72..132]));
}

#[test]
fn placeholders_must_match_the_images() {
    let (processor, images) = (processor(), pictures());
    assert_refused(processor.prompt(&[2, PLACEHOLDER], &images), "has 1 image placeholders");
    assert_refused(processor.prompt(&[PLACEHOLDER], &[]), "0 are needed");
    assert_refused(processor.expanded_prompt(&[PLACEHOLDER; 59], &images[..1]), "60 are needed");
    let joined = vec![PLACEHOLDER; images[0].tokens() + images[1].tokens()];
    assert_refused(processor.expanded_prompt(&joined, &images), "image 0 needs a run of 60");
}

#[test]
fn the_same_bytes_in_another_shape_are_another_picture() {
    let checkpoint = Checkpoint::open(FOLDER).unwrap().with_vision().unwrap();
    let image = |width, height| Image::new(checkpoint.vision().unwrap(), width, height, [7; 864]);
    let prompt =
        |width, height| processor().prompt(&[PLACEHOLDER], &[image(width, height).unwrap()]);
    assert_eq!(prompt(12, 24).unwrap(), prompt(12, 24).unwrap());
    assert_ne!(prompt(12, 24).unwrap(), prompt(24, 12).unwrap());
    assert_refused(image(16, 18), "whole blocks of 12 x 12");
    assert_refused(image(12, 12), "864 bytes");
}

#[test]
fn a_model_without_a_usable_tower_takes_no_images() {
    let llama = Checkpoint::open("../../fixtures/models/llama").unwrap();
    assert_refused(llama.with_vision(), "this llama model takes no images");
    assert_refused(ImageProcessor::new(&Checkpoint::open(FOLDER).unwrap()), "with_vision");
    for (key, value) in [
        ("use_clipped_linears", json!(true)),
        ("head_dim", json!(70)),
        ("position_embedding_size", json!(839)),
        ("patch_size", json!(0)),
    ] {
        let mut config: Value = serde_json::from_slice(&file("config.json")).unwrap();
        config["vision_config"]["position_embedding_size"] = json!(840);
        config["vision_config"][key] = value;
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_refused(Checkpoint::random(folder.path(), 0).unwrap().with_vision(), key);
    }
}
