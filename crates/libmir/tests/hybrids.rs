//! Pools and chats of models that keep states.

use std::fs;

use libmir::libmir_runtime::backend::{Executor, Positions};
use libmir::libmir_runtime::{RequestOptions, SessionOptions};
use libmir::{Capacity, Chat, Demand, DeviceChoice, LoadOptions, Model};
use serde_json::{Value, json};
use tempfile::TempDir;

const TEXT: &str = "../../fixtures/text/byte-level";

/// Like Qwen's, it opens an answer's reasoning, and leaves that of earlier answers out.
const TEMPLATE: &str = "{% for message in messages %}\
    <|start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}<|end|>\n\
    {% endfor %}<|start|>assistant\n<think>\n";

fn load(folder: TempDir) -> Model {
    let options = LoadOptions::new().with_device(DeviceChoice::Cpu).with_random_weights(true);
    Model::load(folder.path(), options).unwrap()
}

/// A model's `config.json` beside a tokenizer and the template.
fn folder(model: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(format!("{TEXT}/{file}"), folder.path().join(file)).unwrap();
    }
    let config = fs::read(format!("../../{model}/config.json")).unwrap();
    let mut config = serde_json::from_slice(&config).unwrap();
    edit(&mut config);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    folder
}

#[test]
fn the_pool_holds_each_sequences_states_and_two_snapshots() {
    let model = load(folder("bench/shapes/qwen3.5-9b", |_| {}));
    let plan = model.checkpoint().plan(&SessionOptions::new()).unwrap();
    let states = plan.state_pages();
    assert!((49 << 20..56 << 20).contains(&(states * plan.page_bytes())), "{states}");

    let limits = |capacity| *model.session(capacity).unwrap().limits();
    let demands = [Demand { prompt: 20, answer: 12 }; 3];
    assert_eq!(limits(Capacity::new().with_demands(demands)).page_count, 3 * (2 + 3 * states));

    // The CPU's default is less than this model's whole context takes.
    let whole = limits(Capacity::new());
    assert_eq!((whole.max_context, whole.page_count), (262_144, 262_144 / 16 + 3 * states));
}

#[test]
fn a_budget_goes_to_the_states_first_and_is_refused_if_they_do_not_fit() {
    let model = load(folder("bench/shapes/qwen3.5-9b", |_| {}));
    let plan = model.checkpoint().plan(&SessionOptions::new()).unwrap();
    let session = |bytes: usize| model.session(Capacity::new().with_kv_budget(bytes as u64));
    assert_eq!(session(plan.sequence_bytes(160)).unwrap().limits().max_context, 160);
    let error = session(plan.sequence_bytes(1) - 1).unwrap_err().to_string();
    assert!(error.contains(&format!("takes {}", plan.sequence_bytes(1))), "{error}");
}

#[test]
fn turn_ten_of_a_chat_prefills_only_that_turn_and_gives_a_cold_runs_logits() {
    let model = load(folder("fixtures/models/qwen3.5", |config| {
        config["text_config"]["vocab_size"] = json!(1024);
        config["text_config"]["max_position_embeddings"] = json!(1024);
    }));
    let engine = || model.engine(Capacity::new().with_max_batch(1)).unwrap();
    let options = || RequestOptions::new().with_max_tokens(6).with_logits(Positions::Last);
    let (mut warm, mut chat, mut earlier) = (engine(), Chat::new(), Vec::new());
    for turn in 1..=10 {
        chat =
            chat.with_message("user", &format!("What does the quick brown fox do on day {turn}?"));
        let prompt = model.text().encode_chat(&chat).unwrap();
        let common = earlier.iter().zip(&prompt).take_while(|(old, new)| old == new).count();
        assert!(turn == 1 || (1..10).contains(&(earlier.len() - common)), "{common}");

        warm.submit(prompt.clone(), options()).unwrap();
        let answer = warm.run().unwrap().remove(0);
        let cached = answer.usage.cached_tokens;
        assert!(earlier.len() - cached <= 32, "turn {turn}: {cached} of {}", earlier.len());
        if turn == 10 {
            let mut cold = engine();
            cold.submit(prompt.clone(), options()).unwrap();
            let expected = cold.run().unwrap().remove(0);
            assert!(cached > 300 && !expected.report.logits.is_empty(), "{cached}");
            assert_eq!(
                (answer.tokens, answer.report.logits),
                (expected.tokens, expected.report.logits)
            );
        }
        chat = chat.with_message("assistant", "<think>\nLet me see.</think>It jumps over the dog.");
        earlier = prompt;
    }
}
