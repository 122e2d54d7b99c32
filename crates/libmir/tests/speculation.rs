//! Drafters that are named at load.

use libmir::{
    Answer, Capacity, Chat, Demand, DeviceChoice, Grammar, LoadOptions, Model, RequestOverrides,
    StoredModel,
};
use libmir_cuda::CudaPlan;
use libmir_runtime::Engine;

const MODEL: &str = "../../fixtures/text/byte-level";

fn answer(speculation: &str, overrides: &RequestOverrides) -> Answer {
    let options = LoadOptions::new().with_device(DeviceChoice::Cpu).with_speculation(speculation);
    let model = Model::load(MODEL, options).unwrap();
    let session = model.session(Capacity::new().with_demands([Demand { prompt: 21, answer: 90 }]));
    let mut engine =
        Engine::new(session.unwrap(), model.engine_options().with_draft_length(4)).unwrap();
    model.submit(&mut engine, &Chat::new().with_message("user", "Hello there"), overrides).unwrap();
    engine.run().unwrap().remove(0)
}

#[test]
fn drafts_change_no_answer_with_or_without_a_grammar() {
    let free = RequestOverrides::new().with_max_tokens(90);
    let bound = free.clone().with_grammar(Grammar::Regex("([ab]{3}, ){12}done".into()));
    for (overrides, drafters) in [(free, &[MODEL][..]), (bound, &[MODEL, "lookup", "auto"])] {
        let plain = answer("off", &overrides);
        assert_eq!(plain.usage.drafts, 0);
        for drafter in drafters {
            let answer = answer(drafter, &overrides);
            assert_eq!((&answer.tokens, &answer.text), (&plain.tokens, &plain.text));
            assert!(answer.usage.accepted_drafts > 0, "{drafter}: {:?}", answer.usage);
        }
    }
}

#[test]
fn what_cannot_draft_is_refused_before_a_device_is_opened() {
    let open = |device, speculation| {
        StoredModel::open(
            MODEL,
            LoadOptions::new().with_device(device).with_speculation(speculation),
        )
    };
    let refusal = |speculation| open(DeviceChoice::Cpu, speculation).unwrap_err().to_string();
    assert!(refusal("mtp").contains("no head for multi-token prediction"));
    assert!(refusal("../../fixtures/models/llama").contains("does not fit the model"));
    assert!(refusal("look-up").contains("there is no folder look-up"));
}

#[test]
fn a_gpu_drafts_by_default_and_plans_for_its_drafter() {
    let open = |device| {
        let options = LoadOptions::new().with_device(device).with_random_weights(true);
        StoredModel::open_without_text("../../bench/shapes/qwen3.5-9b", options)
            .unwrap()
            .checkpoint()
            .clone()
    };
    let (plain, drafting) = (open(DeviceChoice::Cpu), open(DeviceChoice::Cuda(0)));
    assert!(plain.drafter().is_none());
    let quantized = drafting.clone().with_quantized_draft_head().unwrap();
    let [plain, drafting, quantized] =
        [plain, drafting, quantized].map(|it| CudaPlan::new(&it).unwrap().weight_bytes());
    assert_eq!([drafting - plain, quantized - drafting].map(|bytes| bytes / 10_000_000), [48, 54]);
}

#[test]
fn each_drafter_of_the_benchmarks_has_a_plan() {
    for drafter in ["llama-3.1-8b-eagle3", "llama-3.1-8b-dflash", "gemma-4-26b-a4b-assistant"] {
        let (model, _) = drafter.rsplit_once('-').unwrap();
        let options = LoadOptions::new()
            .with_random_weights(true)
            .with_speculation(&*format!("../../bench/drafters/{drafter}"));
        let stored =
            StoredModel::open_without_text(format!("../../bench/shapes/{model}"), options).unwrap();
        let checkpoint = stored.checkpoint().clone().with_quantized_draft_head().unwrap();
        assert!(
            CudaPlan::new(&checkpoint).unwrap().scratch_bytes(&Default::default()).unwrap()
                < 1 << 30
        );
    }
}
