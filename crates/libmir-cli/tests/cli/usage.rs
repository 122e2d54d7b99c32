//! Bad input ends with a one-line cause.

use std::fs;
use std::net::TcpListener;

use crate::folder::Folder;
use crate::support::{LLAMA, Run, mir};

#[test]
fn bad_flags_are_named() {
    for (line, cause) in [
        ("genrate", "genrate"),
        ("generate", "<PROMPT>"),
        ("generate --device tpu Hi", "expected auto, cuda, cuda:N or cpu"),
        ("generate --device cuda:x Hi", "expected auto, cuda, cuda:N or cpu"),
        ("generate --max-tokens 0 Hi", "--max-tokens"),
        ("generate --temperature -1 Hi", "temperature is -1"),
        ("generate --top-p 1.5 Hi", "top-p is 1.5"),
        ("generate --min-p 2 Hi", "min-p is 2"),
        ("generate --repetition-penalty 0 Hi", "the repetition penalty is 0"),
        ("generate --frequency-penalty nan Hi", "the frequency penalty is NaN"),
        ("generate --seed 18446744073709551616 Hi", "--seed"),
        ("generate --logit-bias 5 Hi", "expected a token id, `=` and a number"),
        ("generate --revision v1 Hi", "is a folder"),
        ("serve --port 0 --max-context 513", "--max-context is 513, but"),
        ("serve --port 0 --max-step-tokens 0", "--max-step-tokens must be at least 1"),
        ("generate --stop= Hi", "--stop"),
        ("generate --prompts file Hi", "--prompts"),
        ("generate --logprobs 1 Hi", "--logprobs"),
        ("generate --prompts file --logprobs 257", "256"),
        ("generate --max-batch 0 Hi", "--max-batch"),
        ("generate --kv-budget much Hi", "--kv-budget"),
        ("generate --kv-dtype fp4 Hi", "bf16, fp8"),
        ("generate --raw --system Hi Hi", "--raw"),
        ("serve --port 65536", "--port"),
        ("serve --api-key=", "--api-key"),
        ("serve --port 0", "--tokenizer"),
        ("logits --tokens 1,x --out unused", "'x'"),
        ("logits --tokens 1,128 --out unused", "token 128 is outside the vocabulary of 128"),
        ("logits --tokens 1,2 --prefill 3 --out unused", "only 2 tokens"),
        ("logits --device cpu --tokens 1 --out no/such/file", "cannot write no/such/file"),
        ("bench --prefill 513", "513 tokens do not fit in the context of 512"),
        ("bench --batch 0 --prefill 0", "nothing to time"),
        ("bench --batch 9000", "at most 4096"),
        ("bench --max-step-tokens 0", "--max-step-tokens must be at least 1"),
        ("bench --sustain=-1", "--sustain"),
        ("bench --sustain inf", "--sustain"),
        ("bench --batch 1@0", "--batch"),
        ("bench --batch 1@500", "756 tokens do not fit in the context of 512"),
        ("bench --batch 4096@18446744073709551615", "do not fit in the context of 512"),
        ("bench --device cpu --profile", "needs a GPU"),
    ] {
        mir(line).args(["--model", LLAMA]).fails_with(cause);
    }
}

#[test]
fn a_mistyped_folder_is_not_looked_up() {
    for path in ["../../fixtures/models/lama", "./lama", "/no/lama", "lama"] {
        mir("inspect --model").arg(path).fails_with(&format!("there is no folder {path}, and"));
    }
    mir(&format!("inspect --model {LLAMA}/config.json")).fails_with("is a file");
}

#[test]
fn a_broken_model_is_explained() {
    let (copy, file) = (|| Folder::copy(LLAMA), "model.safetensors");
    let weights = fs::read(format!("{LLAMA}/{file}")).unwrap();
    for (model, cause) in [
        (copy().without("config.json"), "config.json"),
        (copy().without(file), file),
        (copy().with(file, &weights[..weights.len() / 2]), "truncated"),
        (copy().with(file, "version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (copy().edit("config.json", |config| config["model_type"] = "mamba".into()), "mamba"),
        (copy().edit("config.json", |config| config["intermediate_size"] = 8.into()), "shape"),
    ] {
        model.mir("logits --tokens 1 --out unused").fails_with(cause);
    }
}

#[test]
fn help_goes_to_standard_output() {
    assert!(mir("generate --help").succeeds().0.contains("SmolLM2-135M-Instruct"));
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    mir(&format!("serve --model {LLAMA} --port {port}")).fails_with(&format!("127.0.0.1:{port}"));
}
