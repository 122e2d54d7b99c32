//! The ranks together do all that a session does.

use libmir_models::Checkpoint;
use libmir_reference::{Error, ReferenceModel};
use libmir_runtime::backend::{Draft, Executor, Input, check_contract};
use libmir_runtime::kv::{BlockTable, KvElement};

use super::ranks;
use crate::drafting::{DRAFTERS, Oracle};
use crate::support::{ALL_LOGITS, Fixture, logits_of_steps, options, roomy_options, run, sequence};
use crate::vision;

#[test]
fn ranks_keep_the_contract_to_the_bit() {
    for (name, count) in [("llama", 1), ("llama", 4), ("gemma4-shared-kv", 2), ("qwen3.5-moe", 2)] {
        println!("{name} on {count} ranks");
        let checkpoint = Checkpoint::open(Fixture::open(name).folder).unwrap();
        check_contract(|options| ranks(&checkpoint, count, options), 0.0);
    }
    let with_drafter = Oracle::open("assistant").checkpoint();
    check_contract(|options| ranks(&with_drafter, 2, options), 0.0);
}

#[test]
fn every_drafter_guesses_as_its_oracle_does() {
    for name in DRAFTERS {
        let oracle = Oracle::open(name);
        let checkpoint = oracle.checkpoint();
        let split = ranks(&checkpoint, checkpoint.rank_counts()[1], roomy_options());
        let drafts = oracle.guess(split, (5, 2), |ranks, sequences| {
            let tokens = ranks.draft(sequences)?.remove(0).into_iter();
            Ok(vec![tokens.map(|token| Draft { token, logits: Vec::new() }).collect()])
        });
        assert_eq!(Vec::from_iter(drafts.iter().map(|it| it.token)), oracle.drafts, "{name}");
    }
}

#[test]
fn images_give_the_logits_of_transformers() {
    let fixture = vision::fixture();
    let (checkpoint, prompt) = vision::open(&fixture.folder);
    let table = BlockTable::from_pages((0..64).collect(), prompt.tokens.len());
    let step = [sequence(0, Input::Tokens(&prompt.tokens), &table).with_spans(&prompt.spans)];
    let error =
        fixture.error(&run(&mut ranks(&checkpoint, 2, options()), &step, ALL_LOGITS).values);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn fp8_pages_lose_as_little_as_in_one_session() {
    for fixture in ["llama", "olmo2"].map(Fixture::open) {
        let checkpoint = Checkpoint::open(&fixture.folder).unwrap();
        let [whole, split] = [1, 4].map(|count| {
            let ranks = ranks(&checkpoint, count, options().with_kv_element(KvElement::Fp8));
            fixture.error(&logits_of_steps(ranks, [&fixture.tokens[..]]))
        });
        assert!(split > 1e-3 && split < 1.1 * whole, "{split} against {whole}");
    }
}

#[test]
fn a_part_does_not_run_alone() {
    let part = Checkpoint::open(Fixture::open("llama").folder).unwrap().part(0, 2).unwrap();
    assert!(matches!(ReferenceModel::load(&part, |_, _| {}), Err(Error::LonePart)));
}
