//! The promises of every executor, for each way in which layers remember.

use libmir_models::Checkpoint;
use libmir_runtime::backend::check_contract;

use crate::support::{Fixture, session};

#[test]
fn sessions_keep_the_contract_to_the_bit() {
    for name in ["llama", "mistral-sharded", "gemma4", "gemma4-shared-kv", "gpt-oss", "qwen3.5"] {
        println!("{name}");
        let checkpoint = Checkpoint::open(Fixture::open(name).folder).unwrap();
        check_contract(|options| session(&checkpoint, options), 0.0);
    }
}
