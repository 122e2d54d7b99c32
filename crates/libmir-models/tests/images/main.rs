//! Image files of every kind, and their way into a prompt.

mod files;
mod prompts;

use libmir_models::{Checkpoint, Image, images::ImageProcessor};

const FOLDER: &str = "../../fixtures/vision";

fn processor() -> ImageProcessor {
    ImageProcessor::new(&Checkpoint::open(FOLDER).unwrap().with_vision().unwrap()).unwrap()
}

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{FOLDER}/{name}")).unwrap()
}

fn pictures() -> [Image; 2] {
    ["wide.png", "tall.webp"].map(|name| processor().read(&file(name)).unwrap())
}

fn expected(name: &str) -> Vec<u8> {
    let bytes = file("expected.safetensors");
    safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().data().to_vec()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let error = result.err().expect("it should be refused").to_string();
    assert!(error.contains(cause), "\"{error}\" should name {cause:?}");
}
