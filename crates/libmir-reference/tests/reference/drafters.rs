//! Each kind of drafter against the code of its authors.

use std::path::Path;

use libmir_models::{Checkpoint, Error};
use libmir_reference::ReferenceSession;
use libmir_runtime::backend::{Executor, check_contract};

use crate::drafting::{CUTS, DRAFTERS, Oracle};
use crate::support::{MODELS, roomy_options, session};

#[test]
fn drafts_and_logits_are_the_oracles_whole_in_chunks_and_after_rejections() {
    for name in DRAFTERS {
        for cut in CUTS {
            println!("{name}, {cut:?}");
            let oracle = Oracle::open(name);
            let session = session(&oracle.checkpoint(), roomy_options());
            let drafts = oracle.guess(session, cut, ReferenceSession::draft_with_logits);
            assert_eq!(Vec::from_iter(drafts.iter().map(|draft| draft.token)), oracle.drafts);
            let logits = Vec::from_iter(drafts.into_iter().flat_map(|draft| draft.logits));
            assert_eq!(logits.len(), oracle.logits.len());
            for (actual, expected) in logits.into_iter().zip(oracle.logits) {
                assert!(
                    actual == expected || (actual - expected).abs() < 1e-3,
                    "{actual}, {expected}"
                );
            }
        }
    }
}

#[test]
fn sessions_with_drafters_keep_the_contract_to_the_bit() {
    for name in ["mtp-qwen3.5", "eagle3", "dflash2", "assistant"] {
        println!("{name}");
        let checkpoint = Oracle::open(name).checkpoint();
        check_contract(|options| session(&checkpoint, options), 0.0);
    }
}

#[test]
fn random_weights_get_a_drafter_from_its_config_alone() {
    for Oracle { folder, target, .. } in DRAFTERS.map(Oracle::open) {
        if folder.join("config.json").exists() {
            let checkpoint = Checkpoint::random(target, 1).unwrap().with_drafter(folder).unwrap();
            let limits = *session(&checkpoint, roomy_options()).limits();
            assert!(limits.max_own_drafts > 0 && !limits.looks_up);
        }
    }
}

#[test]
fn a_drafter_is_refused_alone_or_beside_another_model() {
    let (eagle, assistant) = (Oracle::open("eagle3"), Oracle::open("assistant"));
    let llama = Checkpoint::open(Path::new(MODELS).join("llama")).unwrap();
    assert!(matches!(llama.clone().with_own_drafter(), Err(Error::NoDraftHead { .. })));
    assert!(matches!(llama.check_drafter(&assistant.folder), Err(Error::DrafterMismatch { .. })));
    assert!(Checkpoint::open(eagle.folder).is_err());
}
