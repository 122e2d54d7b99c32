//! `logits`, `bench`, `inspect` and `doctor`.

use serde_json::{Value, json};

use crate::folder::Folder;
use crate::support::{CHAT_MODEL, LLAMA, MIXTRAL, Run, logits_error, mir};

#[test]
fn logits_match_transformers_wherever_prefill_ends() {
    for prefill in ["", "--prefill 0", "--prefill 19"] {
        let (error, _) = logits_error(LLAMA, &format!("--device cpu {prefill}"));
        assert!(error < 1e-3, "{prefill}: {error}");
    }
}

#[test]
fn fp8_keys_and_values_move_the_logits_a_little() {
    let error = |flags| logits_error(LLAMA, &format!("--device cpu {flags}")).0;
    assert!(error("--deterministic --kv-dtype bf16") < 1e-3);
    let rounded = error("--kv-dtype fp8");
    assert!((1e-3..0.2).contains(&rounded), "{rounded}");
}

#[test]
fn bench_writes_a_line_for_each_cell_from_a_config_alone() {
    let model = Folder::copy(LLAMA).without("model.safetensors");
    let cells = "--batch 1@30,3 --prompt 6 --generate 4 --prefill 9,20 --runs 1 --sustain 0";
    let rows = model.mir(&format!("bench --random-weights --json {cells}")).json_lines();

    let cells: Vec<_> = rows.iter().map(|r| json!([r["phase"], r["batch"], r["prompt"]])).collect();
    let expected =
        json!([["decode", 1, 30], ["decode", 3, 6], ["prefill", 1, 9], ["prefill", 1, 20]]);
    assert_eq!(json!(cells), expected);
    for (row, tokens) in rows.iter().zip([4.0, 12.0, 9.0, 20.0]) {
        let figure = |key: &str| row[key].as_f64().unwrap();
        assert!((figure("tokens_per_second") * figure("seconds") - tokens).abs() < 1e-6);
    }

    let layer = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64 + 2 * 64;
    let (weights, sequence) = (2 * layer + 64 + 128 * 64, 64 + 8 * 2 * 2 * 32);
    assert_eq!(rows[1]["bytes_per_step"], 2 * (weights + 3 * sequence));
}

#[test]
fn bench_states_its_settings_and_its_load() {
    let run = |flags: &str| {
        let cells = "--batch 2 --prompt 6 --generate 4 --runs 1";
        mir(&format!("bench --model {LLAMA} --device cpu --json {cells} {flags}"))
            .json_lines()
            .remove(0)
    };
    let (plain, other) = (run(""), run("--top-p 0.9 --deterministic --kv-dtype fp8"));
    let settings = |row: &Value| json!([row["greedy"], row["deterministic"], row["kv_dtype"]]);
    assert_eq!(settings(&plain), json!([true, false, "bf16"]));
    assert_eq!(settings(&other), json!([false, true, "fp8"]));
    let figure = |row: &Value, key: &str| row[key].as_f64().unwrap();
    let saved = figure(&plain, "bytes_per_step") - figure(&other, "bytes_per_step");
    assert_eq!(saved, f64::from(2 * 8 * 2 * 2 * 32));
    // The CPU copies no weights.
    assert_eq!(json!([plain["load_seconds"], plain["load_bytes_per_second"]]), json!([null, null]));
}

#[test]
fn bench_simulates_acceptance_and_says_so() {
    let bench = |flags: &str| {
        mir(&format!(
            "bench --model {LLAMA} --device cpu --batch 2 --prompt 6 --generate 40 --runs 1 {flags}"
        ))
    };
    for drafter in ["lookup", LLAMA] {
        let row =
            bench(&format!("--json --speculate {drafter} --accept 2.5")).json_lines().remove(0);
        assert_eq!(
            json!([row["simulated"], row["tokens_per_step"], row["steps"]]),
            json!([true, 2.5, 16])
        );
    }
    let real = bench(&format!("--json --speculate {LLAMA} --drafts 4")).json_lines().remove(0);
    assert_eq!(json!([real["simulated"], real["tokens_per_step"]]), json!([false, 5.0]));
    assert!(
        bench("--speculate lookup --accept 2")
            .succeeds()
            .0
            .contains("2.00 tokens a step (simulated)")
    );
    bench("--accept 3").fails_with("need --speculate");
    bench("--speculate lookup --accept 4 --drafts 2").fails_with("from 1 to 3");
}

#[test]
fn bench_times_a_prefix_cold_and_cached() {
    let cells = "--batch 0 --prefix 64 --runs 2 --sustain 0";
    let line = format!("bench --model {LLAMA} --device cpu --json {cells}");
    let cell = |row: &Value| json!([row["phase"], row["prompt"], row["cached_tokens"]]);
    let cells = Vec::from_iter(mir(&line).json_lines().iter().map(cell));
    assert_eq!(cells, [json!(["prefill", 96, null]), json!(["cached", 96, 64])]);
}

#[test]
fn bench_decodes_a_whole_batch_whose_prompts_took_several_steps() {
    let model = Folder::copy(LLAMA).without("model.safetensors");
    let model = model.edit("config.json", |config| config["num_hidden_layers"] = json!(1));
    // The last cell fills the context.
    let cells = "--batch 900@20,2@509 --generate 3 --runs 1";
    assert_eq!(model.mir(&format!("bench --random-weights --json {cells}")).json_lines().len(), 2);
    // In the end, decoding leaves the last prompt one row a step.
    let cells = "--batch 12@20 --generate 3 --runs 1 --max-step-tokens 5";
    assert_eq!(model.mir(&format!("bench --random-weights --json {cells}")).json_lines().len(), 1);
}

#[test]
fn bench_prefills_in_the_chunks_that_serve_takes() {
    let cells = "--batch 0 --prefill 40 --runs 1 --sustain 0";
    let chunks = |flags: &str| {
        let line = format!("bench --model {LLAMA} --device cpu --json {cells} {flags}");
        let row = mir(&line).json_lines().remove(0);
        (row["max_step_tokens"].as_u64().unwrap(), json!([row["default_step"], row["steps"]]))
    };
    let ((default, whole), (help, _)) = (chunks(""), mir("serve --help").succeeds());
    let (_, served) = help.split_once("--max-step-tokens").unwrap();
    assert!(
        served.split_once("[default: ").unwrap().1.starts_with(&format!("{default}]")),
        "{help}"
    );
    let (_, split) = chunks("--max-step-tokens 16");
    assert_eq!([whole[0].clone(), split[0].clone()], [true, false]);
    assert_eq!(split[1].as_u64().unwrap() - whole[1].as_u64().unwrap(), 2);
}

#[test]
fn bench_repeats_a_prefill_for_as_long_as_it_is_asked_to() {
    let cells = "--batch 1 --prompt 6 --generate 4 --prefill 9 --runs 2 --sustain 0.05";
    let rows = mir(&format!("bench --model {LLAMA} --device cpu --json {cells}")).json_lines();
    let figure = |key: &str| rows[1][key].as_f64().unwrap();
    assert_eq!(rows[0]["runs"], 2);
    assert!(figure("runs") >= 2.0 && figure("timed_seconds") >= 0.05, "{}", rows[1]);
    assert!(figure("timed_seconds") > figure("seconds"), "{}", rows[1]);
}

#[test]
fn benchs_table_leaves_out_default_lengths_past_the_context() {
    let line = format!("bench --model {LLAMA} --device cpu --batch 2 --prompt 3 --generate 2");
    let (table, _) = mir(&line).succeeds();
    assert!(table.starts_with("phase") && table.contains("\ndecode"), "{table}");
    assert!(!table.contains("prefill"), "{table}");
}

#[test]
fn inspect_describes_architecture_formats_and_memory() {
    let (report, _) = mir(&format!("inspect --model {LLAMA}")).succeeds();
    for fact in ["llama", "78,144", "2 with 4 query and 2 KV heads of 16", "BF16", "256 B a token"]
    {
        assert!(report.contains(fact), "{fact}: {report}");
    }
    let (report, _) = Folder::copy(LLAMA).without("model.safetensors").mir("inspect").succeeds();
    assert!(report.contains("78,144") && report.contains("no weight files"), "{report}");
}

#[test]
fn inspect_shows_that_sliding_layers_hold_only_their_windows() {
    let gigabytes_at_32k = |shape: &str| -> f64 {
        let (report, _) = mir(&format!("inspect --model ../../bench/shapes/{shape}")).succeeds();
        let (before, _) = report.split_once(" for 32,768 tokens").expect(&report);
        let (number, unit) = before.rsplit(", ").next().unwrap().split_once(' ').unwrap();
        number.parse::<f64>().unwrap() / if unit == "MB" { 1e3 } else { 1.0 }
    };
    // The full layers alone hold the lower figures.
    assert!((2.68..=4.0).contains(&gigabytes_at_32k("gemma-4-31b")));
    let all_layers = 24.0 * 2048.0 * 32_768.0 / 1e9;
    assert!((0.5..=0.55).contains(&(gigabytes_at_32k("gpt-oss-20b") / all_layers)));
}

#[test]
fn inspect_shows_what_loading_would_refuse() {
    let refusal = |model: &Folder, flags: &str| {
        let (report, _) = model.mir(&format!("inspect {flags}")).succeeds();
        report.split_once("unsupported").unwrap().1.trim().to_owned()
    };
    let with_heads = |size: usize| {
        let model = Folder::copy(LLAMA).without("model.safetensors");
        model.edit("config.json", |config| config["head_dim"] = size.into())
    };
    assert!(refusal(&with_heads(6), "").starts_with("on a GPU: "));
    assert_eq!(refusal(&with_heads(72), ""), "nothing");
    assert!(refusal(&with_heads(72), "--kv-dtype fp8").starts_with("on a GPU: "));
    assert_eq!(refusal(&Folder::copy(CHAT_MODEL), ""), "nothing");
    let unparsable = Folder::copy(CHAT_MODEL).with("chat_template.jinja", "{% if");
    assert!(refusal(&unparsable, "").starts_with("text: "));
}

#[test]
fn only_the_selected_experts_count_as_active_and_as_read() {
    let (report, _) = mir(&format!("inspect --model {MIXTRAL}")).succeeds();
    for fact in ["136,000", "86,848 for each token", "2 of 4 experts, each a Silu MLP of 64"] {
        assert!(report.contains(fact), "{fact}: {report}");
    }

    let cells = "--batch 1 --prompt 6 --generate 4 --runs 1";
    let rows = mir(&format!("bench --model {MIXTRAL} --device cpu --json {cells}")).json_lines();
    let (weights, sequence) = (86_848 - 96 * 64, 64 + 8 * 2 * 2 * 32);
    assert_eq!(rows[0]["bytes_per_step"], 2 * (weights + sequence));
}

#[test]
fn doctor_fails_without_a_gpu_unless_the_cpu_is_asked_for() {
    mir("doctor").env("CUDA_VISIBLE_DEVICES", "").fails_with("");
    assert!(mir("doctor --device cpu").succeeds().0.contains("threads"));
}

#[test]
fn tensors_that_the_config_leaves_out_are_noted() {
    let model =
        Folder::copy(LLAMA).edit("config.json", |config| config["num_hidden_layers"] = json!(1));
    let (_, notes) = model.mir("inspect").succeeds();
    assert!(notes.contains("9 stored tensors unused, such as `model.layers.1."), "{notes}");
}
