//! `--quantize`, and checkpoints that come quantized.

use serde_json::json;

use crate::folder::{Folder, expected_stdout};
use crate::support::{CHAT_MODEL, LLAMA, Run, logits_error, mir};

const MLX: &str = "../../fixtures/models/mlx-mxfp4";
const FP8: &str = "../../fixtures/models/compressed-fp8-channel";

#[test]
fn logits_move_as_far_as_the_format_is_narrow() {
    let error = |format| logits_error(LLAMA, &format!("--device cpu --quantize {format}")).0;
    let (wide, narrow) = (error("affine8-g32"), error("mxfp4"));
    assert!(wide > 1e-3 && narrow > 4.0 * wide, "{wide}, {narrow}");
    assert!(logits_error(MLX, "--device cpu").0 < 1e-3);
}

#[test]
fn activations_are_fp8_where_declared_unless_the_flag_keeps_them() {
    let error = |flags| logits_error(FP8, &format!("--device cpu {flags}")).0;
    assert!(error("") < 1e-3 && error("--bf16-activations") > 1e-2);

    let (stored, implied) = (Folder::copy(FP8), Folder::copy(FP8).without("model.safetensors"));
    for (model, flags) in [(stored, ""), (implied, ""), (Folder::copy(LLAMA), "--quantize fp8")] {
        let report = |more| model.mir(&format!("inspect {flags} {more}")).succeeds().0;
        assert!(report("").contains("FP8, with a scale for each token"), "{}", report(""));
        assert!(!report("--bf16-activations").contains("activations"));
    }
}

#[test]
fn generate_runs_the_quantized_model() {
    let model = Folder::copy(CHAT_MODEL);
    let line = "generate --max-tokens 24 --quantize affine2-row";
    let (answer, report) = model.mir(line).arg("Hello there").succeeds();
    assert_ne!(answer, expected_stdout("chat"));
    assert!(report.contains("generated"), "{report}");
}

#[test]
fn bench_counts_packed_bytes_from_the_flag_or_the_config() {
    let model = Folder::copy(LLAMA).without("model.safetensors");
    let bytes = |model: &Folder, flags: &str| {
        let cells = "--batch 1 --prompt 2 --generate 1 --prefill 0 --runs 1";
        let rows =
            model.mir(&format!("bench --random-weights --json {cells} {flags}")).json_lines();
        rows[0]["bytes_per_step"].as_u64().unwrap()
    };
    let projections = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64);
    let dense = bytes(&model, "");
    assert_eq!(bytes(&model, "--quantize affine4-g32"), dense - projections * (16 - 5) / 8);

    // MLX also quantizes the head, and the one row of the embedding that a step reads.
    let mlx = json!({"bits": 4, "group_size": 32});
    let model = model.edit("config.json", |config| config["quantization"] = mlx);
    assert_eq!(bytes(&model, ""), dense - (projections + 129 * 64) * (16 - 5) / 8);
}

#[test]
fn inspect_lists_formats_and_a_group_that_did_not_fit_is_reported() {
    let (report, notes) =
        mir(&format!("inspect --model {LLAMA} --quantize affine4-g64")).succeeds();
    assert!(report.contains("quantized to") && report.contains("affine4-g32"), "{report}");
    assert!(notes.contains("96 columns") && notes.contains("down_proj"), "{notes}");

    for model in [
        Folder::copy(MLX),
        Folder::copy(MLX).without("model.safetensors").without("model.safetensors.index.json"),
    ] {
        let (report, notes) = model.mir("inspect").succeeds();
        assert!(
            ["mxfp4", "affine8-g32", "BF16"].iter().all(|name| report.contains(name)),
            "{report}"
        );
        assert_eq!(notes, "");
    }
}

#[test]
fn an_unknown_format_and_a_second_quantization_are_refused() {
    mir(&format!("bench --model {LLAMA} --quantize int4")).fails_with("affineB-g128");
    mir(&format!("bench --model {MLX} --quantize nvfp4")).fails_with("already quantized");
}
