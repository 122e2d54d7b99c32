//! Drafters, with what the code of their authors guesses.

use std::fs;
use std::path::{Path, PathBuf};

use libmir_models::{Checkpoint, ModelFiles, built_in};
use libmir_runtime::Uuid;
use libmir_runtime::backend::{Bias, Draft, Executor, Input, SamplingLogits, SequenceStep, Step};
use safetensors::SafeTensors;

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
    pub drafts: Vec<u32>,
    pub logits: Vec<f32>,
    #[allow(dead_code, reason = "the reference does not round")]
    pub bf16_error: f32,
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
            bf16_error: bytemuck::pod_read_unaligned(data("bf16_error")),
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

    /// Runs the tokens in steps of `chunk`, each with so many drafts that it rejects, and then has `draft` guess.
    pub fn guess<E: Executor>(
        &self,
        mut session: E,
        (chunk, wrong_drafts): (usize, usize),
        draft: impl FnOnce(&mut E, &[SequenceStep]) -> Result<Vec<Vec<Draft>>, E::Error>,
    ) -> Vec<Draft> {
        let mut cache = session.limits().cache_manager().unwrap();
        let (mut lease, (known, last)) =
            (cache.start(), self.tokens.split_at(self.tokens.len() - 1));
        let ban = [Bias::ban(0)];
        for new in known.chunks(chunk) {
            let (length, drafts) = (lease.token_count() + new.len(), vec![0; wrong_drafts]);
            cache.grow(&mut lease, new.len() + wrong_drafts).unwrap();
            let step = SequenceStep::new(
                Uuid::nil(),
                Input::Tokens(new),
                lease.table(),
                SamplingLogits::None,
            );
            session.enqueue(&Step::new(&[step.with_drafts(&drafts).with_biases(&ban, 0)])).unwrap();
            assert!(session.read().unwrap().accepted.concat().is_empty());
            cache.take_back(&mut lease, length).unwrap();
        }
        cache.grow(&mut lease, 1 + self.drafts.len()).unwrap();
        let step = SequenceStep::new(
            Uuid::nil(),
            Input::Tokens(last),
            lease.table(),
            SamplingLogits::None,
        );
        draft(&mut session, &[step.with_own_drafts(self.drafts.len())]).unwrap().remove(0)
    }
}

/// The tokens whole, in chunks, and singly with rejected drafts.
pub const CUTS: [(usize, usize); 3] = [(23, 0), (5, 0), (1, 3)];
