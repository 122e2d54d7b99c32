//! Runs `bench` on a miniature workspace, whose `mir` makes up its figures.

mod support;

use std::fs;
use std::process::Command;

use support::{Workspace, expect_exit};

/// It answers 1,000 tokens a second for each cell that it is asked for, and fails on NVFP4.
const MIR: &str = r##"
fn main() {
    let args: Vec<String> = std::env::args().collect();
    let value = |flag| args.iter().position(|arg| arg == flag).map(|at| args[at + 1].as_str());
    assert!(std::path::Path::new(value("--model").unwrap()).join("config.json").exists());
    assert!(value("--quantize") != Some("nvfp4") || std::env::var("NO_NVFP4").is_err());
    let sizes = |flag| value(flag).unwrap().split(',').filter(|&size| size != "0");
    let decode = sizes("--batch").map(|cell| cell.split_once('@').unwrap_or((cell, "128")));
    let prefill = sizes("--prefill").map(|prompt| ("prefill", ("1", prompt)));
    for (phase, (batch, prompt)) in decode.map(|cell| ("decode", cell)).chain(prefill) {
        print!(r#"{{"phase":"{phase}","batch":{batch},"prompt":{prompt},"generate":256,"#);
        print!(r#""tokens_per_second":1000,"bytes_per_step":2e9,"share_of_read":0.5,"#);
        print!(r#""device":"Toy","read_bytes_per_second":4e12,"kernels":"tuned","#);
        println!(r#""kv_dtype":"bf16","greedy":true,"deterministic":false}}"#);
    }
}"##;
const PAGE: &str =
    "Before\n<!-- cargo xtask bench: start -->\nstale\n<!-- cargo xtask bench: end -->\nAfter\n";
const FILES: [(&str, &str); 4] = [
    ("Cargo.toml", "[workspace]\nmembers = ['crates/*']\nresolver = '3'"),
    ("crates/libmir-cli/Cargo.toml", "[package]\nname = 'libmir-cli'\nedition = '2024'"),
    ("crates/libmir-cli/src/bin/mir.rs", MIR),
    ("docs/performance.md", PAGE),
];
const LINE: &str = r#"{"row":"gpt-oss-20b-mxfp4","phase":"decode","batch":1,"prompt":128,"generate":256,
"tokens_per_second":638,"bytes_per_step":3.7e9,"share_of_read":0.76,"experts_per_step":4,"device":"Toy",
"read_bytes_per_second":3.1e12,"kernels":"tuned","kv_dtype":"bf16","greedy":true,"deterministic":false}"#;

/// It has the repository's table, shapes and runner, and no results.
fn workspace() -> Workspace {
    let workspace = Workspace::new(&FILES);
    expect_exit(0, Command::new("cp").args(["-R", "../bench"]).arg(workspace.path("bench")));
    expect_exit(0, Command::new("rm").arg("-f").arg(workspace.path("bench/results.jsonl")));
    workspace
}

fn read(workspace: &Workspace, path: &str) -> String {
    fs::read_to_string(workspace.path(path)).unwrap()
}

/// Imports `LINE` with one change.
fn import(workspace: &Workspace, from: &str, to: &str) -> Command {
    let line = LINE.replace('\n', "").replace(from, to);
    fs::write(workspace.path("run.jsonl"), format!("\n{line}\r\n")).unwrap();
    workspace.xtask(&["bench", "--from", "run.jsonl"])
}

#[test]
fn the_runner_fills_every_cell_over_several_runs() {
    let workspace = workspace();
    let failure = expect_exit(1, workspace.xtask(&["bench"]).env("NO_NVFP4", "1"));
    assert!(failure.contains("failed: llama-3.1-8b-nvfp4 gemma-4-26b-a4b-nvfp4"), "{failure}");
    assert!(read(&workspace, "docs/performance.md").contains("| Llama 3.1 8B, NVFP4 | mir | – |"));

    expect_exit(0, &mut workspace.xtask(&["bench", "llama-3.1-8b-nvfp4", "gemma-4-26b-a4b-nvfp4"]));
    let page = read(&workspace, "docs/performance.md");
    assert!(page.starts_with("Before\n") && page.ends_with("end -->\nAfter\n"), "{page}");
    assert!(!page.contains("stale") && !page.contains('–'), "{page}");
    assert!(page.contains("1B, BF16 | mir | **1,000** (1.29×) | 1,000 (0.17×) |"), "{page}");
    assert!(page.contains("| vLLM | 776 | 6,027 |") && page.contains("| target | 950 |"), "{page}");
    assert_eq!(read(&workspace, "bench/results.jsonl").lines().count(), 13 * 7);

    let chart = read(&workspace, "docs/speed.svg");
    assert!(chart.contains("Qwen3-30B-A3B") && chart.contains("prefill 8,192"), "{chart}");
    assert_eq!(chart.matches("fill=\"#084594\"").count(), 7 + 1, "a bar a row, and the legend");

    let unknown = expect_exit(1, &mut workspace.xtask(&["bench", "llama"]));
    assert!(unknown.contains("there is no row llama."), "{unknown}");
}

#[test]
fn a_later_line_replaces_its_cell_alone() {
    let workspace = workspace();
    for (from, to) in [("638", "1"), (r#""batch":1"#, r#""batch":8"#), ("", "")] {
        expect_exit(0, &mut import(&workspace, from, to));
    }
    let page = read(&workspace, "docs/performance.md");
    assert!(page.contains("MXFP4 | mir | **638** (2.00×) | 638 (0.42×) | – |"), "{page}");
    assert!(page.contains("| 3.70 GB, 76%, 4.0 experts |") && page.contains("(3,100 GB/s)"));
}

#[test]
fn a_line_of_another_method_is_refused_and_changes_nothing() {
    let workspace = workspace();
    for (from, to, cause) in [
        ("tuned", "portable", "not the portable ones"),
        ("bf16", "fp8", "not fp8"),
        (r#""greedy":true"#, r#""greedy":false"#, "greedy"),
        (r#""deterministic":false"#, r#""deterministic":true"#, "--deterministic"),
        ("256", "16", "not 16"),
        ("20b", "120b", "no row gpt-oss-120b"),
        ("128", "100", "no decode of 1 x 100"),
        ("}", "", "EOF"),
    ] {
        let error = expect_exit(1, &mut import(&workspace, from, to));
        assert!(error.contains("run.jsonl: line 2") && error.contains(cause), "{error}");
    }
    assert_eq!(read(&workspace, "docs/performance.md"), PAGE);
    assert!(!workspace.path("bench/results.jsonl").exists());
}
