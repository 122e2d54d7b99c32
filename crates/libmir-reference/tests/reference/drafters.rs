//! Each kind of drafter against the code of its authors.

use std::fs;
use std::path::{Path, PathBuf};

use libmir_models::{Checkpoint, Error, ModelFiles, built_in};
use libmir_runtime::backend::{Bias, Executor, Input, Readback, check_contract};
use safetensors::SafeTensors;

use crate::support::{MODELS, roomy_options, run, sequence, session};

const FIXTURES: &str = "../../fixtures";
pub const DRAFTERS: [&str; 13] = [
    "mtp-qwen3.5",
    "mtp-qwen3.5-moe",
    "mtp-glm4-moe",
    "mtp-glm4-moe-lite",
    "mtp-deepseek-v3",
    "eagle3",
    "eagle3-nested-taps",
    "eagle3-speculators",
    "dflash",
    "dflash2",
    "dflash-speculators",
    "assistant",
    "assistant-clusters",
];

/// A drafter, and what it guesses after some tokens.
pub struct Oracle {
    pub folder: PathBuf,
    pub target: PathBuf,
    tokens: Vec<u32>,
    drafts: Vec<u32>,
    logits: Vec<f32>,
}

impl Oracle {
    pub fn open(name: &str) -> Self {
        let folder = Path::new(FIXTURES).join("drafters").join(name);
        let bytes = fs::read(folder.join("expected.safetensors")).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let expected = SafeTensors::deserialize(&bytes).unwrap();
        let data = |name| expected.tensor(name).unwrap().data();
        Self {
            target: Path::new(FIXTURES).join(&header.metadata().as_ref().unwrap()["target"]),
            tokens: bytemuck::pod_collect_to_vec(data("tokens")),
            drafts: bytemuck::pod_collect_to_vec(data("drafts")),
            logits: bytemuck::pod_collect_to_vec(data("logits")),
            folder,
        }
    }

    /// A folder without a config holds a head, which joins its target's tensors.
    pub fn checkpoint(&self) -> Checkpoint {
        if self.folder.join("config.json").exists() {
            return Checkpoint::open(&self.target).unwrap().with_drafter(&self.folder).unwrap();
        }
        let head = fs::read(self.folder.join("model.safetensors")).unwrap();
        let files = ModelFiles::open(&self.target).unwrap().with_safetensors(head).unwrap();
        Checkpoint::new(files, built_in).unwrap().with_own_drafter().unwrap()
    }

    /// Runs the tokens in steps of `chunk`, each with so many drafts that it rejects.
    fn check(&self, chunk: usize, wrong_drafts: usize) {
        let mut session = session(&self.checkpoint(), roomy_options());
        let mut cache = session.limits().cache_manager().unwrap();
        let (mut lease, (known, last)) =
            (cache.start(), self.tokens.split_at(self.tokens.len() - 1));
        let ban = [Bias::ban(0)];
        for new in known.chunks(chunk) {
            let (length, drafts) = (lease.token_count() + new.len(), vec![0; wrong_drafts]);
            cache.grow(&mut lease, new.len() + wrong_drafts).unwrap();
            let step = sequence(0, Input::Tokens(new), lease.table())
                .with_drafts(&drafts)
                .with_biases(&ban, 0);
            assert!(run(&mut session, &[step], Readback::Nothing).accepted[0].is_empty());
            cache.take_back(&mut lease, length).unwrap();
        }
        cache.grow(&mut lease, 1 + self.drafts.len()).unwrap();
        let step =
            sequence(0, Input::Tokens(last), lease.table()).with_own_drafts(self.drafts.len());
        let drafts = session.draft_with_logits(&[step]).unwrap().remove(0);

        assert_eq!(Vec::from_iter(drafts.iter().map(|draft| draft.token)), self.drafts);
        let logits = Vec::from_iter(drafts.into_iter().flat_map(|draft| draft.logits));
        assert_eq!(logits.len(), self.logits.len());
        for (actual, &expected) in logits.into_iter().zip(&self.logits) {
            assert!(actual == expected || (actual - expected).abs() < 1e-3, "{actual}, {expected}");
        }
    }
}

#[test]
fn drafts_and_logits_are_the_oracles_whole_in_chunks_and_after_rejections() {
    for name in DRAFTERS {
        for (chunk, wrong_drafts) in [(23, 0), (5, 0), (1, 3)] {
            println!("{name} in chunks of {chunk}");
            Oracle::open(name).check(chunk, wrong_drafts);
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
            assert!(session(&checkpoint, roomy_options()).limits().max_own_drafts > 0);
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
