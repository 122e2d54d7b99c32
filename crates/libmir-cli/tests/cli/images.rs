use crate::folder::Folder;
use crate::support::{CHAT_MODEL, Run, logits_error, mir};

const MODEL: &str = "../../fixtures/vision";
const IMAGES: &str =
    "--image ../../fixtures/vision/wide.png --image ../../fixtures/vision/tall.webp";

#[test]
fn logits_from_image_files_match_transformers() {
    for prefill in ["", "--prefill 0", "--prefill 100"] {
        let (error, _) = logits_error(MODEL, &format!("--device cpu {IMAGES} {prefill}"));
        assert!(error < 1e-3, "{prefill}: {error}");
    }
}

#[test]
fn an_answer_depends_on_the_images() {
    let generate = |flags: &str| {
        let line = format!("generate --model {MODEL} --device cpu --temperature 2 --seed 1");
        mir(&format!("{line} --max-tokens 8 {flags}")).succeeds()
    };
    let (with_images, notes) = generate(&format!("{IMAGES} a"));
    assert!(notes.contains("128 prompt tokens"), "{notes}");
    assert_ne!(with_images, generate("a").0);
    assert!(generate(&format!("{IMAGES} --raw <|image|>a<|image|>")).1.contains("125 prompt"));
}

#[test]
fn an_image_that_cannot_be_used_is_explained() {
    let generate =
        |model: &str, flags: &str| mir(&format!("generate --device cpu --model {model} {flags} a"));
    generate(CHAT_MODEL, IMAGES).fails_with("takes no images");
    generate(MODEL, "--image absent.png").fails_with("cannot read absent.png");
    generate(MODEL, "--image Cargo.toml").fails_with("not a PNG, JPEG or WebP");
    generate(MODEL, &format!("{IMAGES} --raw")).fails_with("has 0 image placeholders");
    Folder::copy(MODEL)
        .mir(&format!("logits {IMAGES} --tokens 4,5,6 --out unwritten"))
        .fails_with("120 are needed for 2");
}

#[test]
fn inspect_shows_the_tower_or_why_it_is_unusable() {
    let report = mir(&format!("inspect --model {MODEL}")).succeeds().0;
    assert!(report.contains("2 with 2 query and 2 KV heads of 72"), "{report}");
    assert!(report.contains("up to 70 tokens"), "{report}");
    let clipped = Folder::copy(MODEL)
        .edit("config.json", |config| config["vision_config"]["use_clipped_linears"] = true.into());
    assert!(clipped.mir("inspect").succeeds().0.contains("unusable: config.json: `use_clipped"));
}
