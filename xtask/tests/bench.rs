//! Runs `bench` on a miniature workspace, whose `mir` makes up its figures.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use support::{Workspace, expect_exit};

/// It answers 1,000 tokens a second for each cell, or 800 if deterministic, and fails on NVFP4.
const MIR: &str = r##"
fn main() {
    let args: Vec<String> = std::env::args().collect();
    let value = |flag| args.iter().position(|arg| arg == flag).map(|at| args[at + 1].as_str());
    assert!(std::path::Path::new(value("--model").unwrap()).join("config.json").exists());
    assert!(value("--quantize") != Some("nvfp4") || std::env::var("NO_NVFP4").is_err());
    let has = |flag| args.iter().any(|arg| arg == flag);
    let kernels = if has("--portable-kernels") { "portable" } else { "tuned" };
    let (kv, deterministic) = (value("--kv-dtype").unwrap_or("bf16"), has("--deterministic"));
    let speed = if deterministic { 800 } else { 1000 };
    eprintln!("loading for {} runs", value("--runs").unwrap());
    let sizes = |flag| value(flag).unwrap().split(',').filter(|&size| size != "0");
    let decode = sizes("--batch").map(|cell| cell.split_once('@').unwrap_or((cell, "128")));
    let prefill = sizes("--prefill").map(|prompt| ("prefill", ("1", prompt)));
    for (phase, (batch, prompt)) in decode.map(|cell| ("decode", cell)).chain(prefill) {
        print!(r#"{{"phase":"{phase}","batch":{batch},"prompt":{prompt},"generate":256,"#);
        print!(r#""tokens_per_second":{speed},"bytes_per_step":2e9,"share_of_read":0.5,"#);
        print!(r#""device":"Toy","read_bytes_per_second":4e12,"kernels":"{kernels}","#);
        print!(r#""timed_seconds":3.1,"default_step":true,"#);
        println!(r#""kv_dtype":"{kv}","greedy":true,"deterministic":{deterministic}}}"#);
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
const DECODE: &str = r#""decode","batch":1,"prompt":128"#;
const PREFILL: &str = r#""prefill","batch":1,"prompt":2048"#;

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
    assert_eq!(failure.matches("loading for 1 runs").count(), 19 - 2, "one load a row");
    assert!(read(&workspace, "docs/performance.md").contains("| Llama 3.1 8B, NVFP4 | mir | – |"));

    expect_exit(0, &mut workspace.xtask(&["bench", "llama-3.1-8b-nvfp4", "gemma-4-26b-a4b-nvfp4"]));
    let page = read(&workspace, "docs/performance.md");
    assert!(page.starts_with("Before\n") && page.ends_with("end -->\nAfter\n"), "{page}");
    assert!(!page.contains("stale") && page.matches('–').count() == 1, "{page}");
    for part in [
        "the multiple of vLLM 0.35's speed",
        "1B, BF16 | mir | 1,000 (1.31×) | **1,000 (0.17×)** |",
        "| vLLM | 761 | 5,907 |",
        "| floor | 1,091 |  |",
        "| vLLM† | 286 |",
        "\n† vLLM 0.26\n",
        "| vLLM | 239 | 1,262 | 3,344 | – | 232 |",
        "(0.30×)** | 1,000 | 1,000 (4.31×) |",
        "BF16 |  | decode 1, 32K | 1,000 |  | 2.00 GB, 50% |",
        "BF16 |  | prefill 32,768 | 1,000 |",
        "BF16 | `--kv-dtype fp8` | decode 32, 8K | 1,000 | 100% |",
        "4-bit | `--deterministic` | decode 128 | 800 | 80% |",
    ] {
        assert!(page.contains(part), "{part}: {page}");
    }
    assert_eq!(read(&workspace, "bench/results.jsonl").lines().count(), 16 * 7 + 12);

    let chart = read(&workspace, "docs/speed.svg");
    assert!(chart.contains("NVFP4†") && chart.contains("prefill 8,192"), "{chart}");
    assert_eq!(chart.matches("fill=\"#084594\"").count(), 9 + 1, "a bar a row, and the legend");
    assert_eq!(chart.matches("stroke=\"#A50F15\"").count(), 5 + 1, "the floors, and the legend");

    let unknown = expect_exit(1, &mut workspace.xtask(&["bench", "llama"]));
    assert!(unknown.contains("there is no row llama."), "{unknown}");
}

#[test]
fn the_runner_of_drafts_labels_each_line_and_goes_on_after_a_failure() {
    let workspace = workspace();
    let mir = "#!/bin/sh\ncase \"$*\" in *dflash*) exit 1;; esac\n\
        for word; do case $word in */*) test -f $word/config.json || exit;; esac; done\n\
        echo '{\"steps\":1}'\n";
    fs::write(workspace.path("mir"), mir).unwrap();
    expect_exit(0, Command::new("chmod").arg("+x").arg(workspace.path("mir")));
    let mut command = Command::new(workspace.path("bench/drafts"));
    let output = expect_exit(1, command.current_dir(workspace.path("")).env("MIR", "./mir"));

    let (lines, failures): (Vec<_>, Vec<_>) = output.lines().partition(|it| it.starts_with('{'));
    assert!(matches!(failures[..], [only] if only.contains("dflash")), "{output}");
    let flags =
        |line: &&str| serde_json::from_str::<serde_json::Value>(line).unwrap()["flags"].to_string();
    let flags = BTreeSet::from_iter(lines.iter().map(flags));
    assert_eq!((flags.len(), lines.len()), (37, 37));
    assert_eq!(flags.iter().filter(|it| it.contains("eagle3")).count(), 2);
}

#[test]
fn a_later_line_replaces_its_cell_alone() {
    let workspace = workspace();
    for (from, to) in [("638", "1"), (r#""batch":1"#, r#""batch":8"#), ("", "")] {
        expect_exit(0, &mut import(&workspace, from, to));
    }
    let page = read(&workspace, "docs/performance.md");
    assert!(page.contains("MXFP4 | mir | 638 (1.95×) | **638 (0.41×)** | – |"), "{page}");
    assert!(page.contains("| 3.70 GB, 76%, 4.0 experts |") && page.contains("(3,100 GB/s)"));
}

#[test]
fn a_line_of_another_method_is_refused_and_changes_nothing() {
    let workspace = workspace();
    for (from, to, cause) in [
        ("tuned", "portable", "without --portable-kernels"),
        ("bf16", "fp8", "without --kv-dtype fp8"),
        (r#""greedy":true"#, r#""greedy":false"#, "greedy"),
        (r#""deterministic":false"#, r#""deterministic":true"#, "--deterministic"),
        ("gpt-oss-20b-mxfp4", "llama-3.1-8b-4bit-portable", "with --portable-kernels"),
        (r#""greedy""#, r#""speculative":true,"greedy""#, "--speculate"),
        (DECODE, PREFILL, "sustained for 3 seconds, not 0"),
        (DECODE, &format!(r#"{PREFILL},"timed_seconds":2.9,"default_step":true"#), "not 2.9"),
        (DECODE, &format!(r#"{PREFILL},"timed_seconds":3,"default_step":false"#), "--max-step"),
        (r#""batch":1"#, r#""batch":200"#, "no decode of 200 x 128"),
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
