//! The bookkeeping around the compilers, tested with a stand-in for them.

use std::fs;
use std::path::Path;

use anyhow::ensure;
use tempfile::TempDir;

use super::check::MAX_IMAGE_BYTES;
use super::files::{read_text, write};
use super::*;

const SOURCES: [(&str, &str); 8] = [
    ("kernels/include/params.h", "#include <stdint.h>\n"),
    ("kernels/include/outer.cuh", "  #  include \"inner.cuh\" // indented\n"),
    ("kernels/include/inner.cuh", "#include \"../include/outer.cuh\"\n"),
    ("kernels/include/local.cuh", "// Hidden from norm.cu by the one beside it.\n"),
    ("kernels/rows/local.cuh", "#include \"outer.cuh\"\n#include \"cuda_bf16.h\"\n"),
    ("kernels/rows/norm.cu", "#include \"local.cuh\"\n"),
    ("kernels/linear/wide_sm90.cu", "#include \"params.h\"\n"),
    ("kernels/matmul/matmul.cu", "// #include \"params.h\"\n"),
];
const BINDINGS: &str = "crates/mircuda-ops/src/params/generated.rs";
const WIDE: &str = "crates/mircuda-ops/images/wide_sm90.tuned.fatbin";
const NORM: [&str; 2] = [
    "crates/mircuda-ops/images/norm.portable.fatbin",
    "crates/mircuda-ops/images/norm.tuned.fatbin",
];
const MATMUL: [&str; 2] =
    ["crates/mircuda/images/matmul.portable.fatbin", "crates/mircuda/images/matmul.tuned.fatbin"];

struct Workspace(TempDir);

impl Workspace {
    fn unbuilt() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        workspace.write("Cargo.lock", "[[package]]\nname = \"mircuda\"\n");
        SOURCES.iter().for_each(|(path, text)| workspace.write(path, text));
        workspace
    }

    fn built() -> Self {
        let workspace = Self::unbuilt();
        workspace.build(|_| Ok(b"built\n".to_vec())).unwrap();
        workspace
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, path: &str, text: &str) {
        write(&self.root().join(path), text.as_bytes()).unwrap();
    }

    fn build(&self, tool: impl Fn(&Artifact) -> Result<Vec<u8>> + Sync) -> Result<()> {
        let artifacts = artifact::discover(self.root())?;
        rebuild(&select(&artifacts, &[])?, Manifests::load(self.root())?, |artifact| {
            Ok(Built { bytes: tool(artifact)?, report: String::new() })
        })
    }

    fn stale(&self) -> Vec<String> {
        let manifests = Manifests::load(self.root()).unwrap();
        let mut artifacts = artifact::discover(self.root()).unwrap();
        artifacts.retain(|artifact| !manifests.is_fresh(artifact));
        artifacts.iter().map(|artifact| artifact.output().display().to_string()).collect()
    }

    #[track_caller]
    fn assert_check_fails(&self, cause: &str) {
        let message = check(self.root()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn each_source_has_its_outputs() {
    let expected = [[BINDINGS, WIDE], MATMUL, NORM].concat();
    assert_eq!(Workspace::unbuilt().stale(), expected);
}

#[test]
fn a_built_workspace_passes_and_needs_no_compiler() {
    let workspace = Workspace::built();
    check(workspace.root()).unwrap();
    update(workspace.root(), &[]).unwrap();
    assert!(!workspace.root().join("target").exists());
}

#[test]
fn an_edit_makes_exactly_its_dependents_stale() {
    let cases: [(&str, &[&str]); 7] = [
        ("kernels/matmul/matmul.cu", &MATMUL),
        ("kernels/rows/local.cuh", &NORM),
        ("kernels/include/inner.cuh", &NORM),
        ("kernels/include/local.cuh", &[]),
        ("kernels/include/params.h", &[BINDINGS, WIDE]),
        (WIDE, &[WIDE]),
        (BINDINGS, &[BINDINGS]),
    ];
    for (edited, expected) in cases {
        let workspace = Workspace::built();
        workspace.write(edited, "// edited\n");
        assert_eq!(workspace.stale(), expected, "after editing {edited}");
        for path in expected {
            workspace.assert_check_fails(&format!("{path} is stale"));
        }
    }
}

#[test]
fn a_deleted_image_is_stale() {
    let workspace = Workspace::built();
    fs::remove_file(workspace.root().join(WIDE)).unwrap();
    assert_eq!(workspace.stale(), [WIDE]);
}

#[test]
fn line_endings_and_byte_order_marks_do_not_matter() {
    let workspace = Workspace::built();
    let generated = [BINDINGS, "crates/mircuda/images/manifest.json", "Cargo.lock"];
    for path in SOURCES.map(|(path, _)| path).into_iter().chain(generated) {
        let text = fs::read_to_string(workspace.root().join(path)).unwrap();
        workspace.write(path, &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    check(workspace.root()).unwrap();
}

#[test]
fn a_moved_checkout_stays_fresh() {
    let (built, moved) = (Workspace::built(), Workspace::unbuilt());
    fs::rename(built.root().join("crates"), moved.root().join("crates")).unwrap();
    check(moved.root()).unwrap();
}

#[test]
fn flags_are_among_the_inputs() {
    let workspace = Workspace::unbuilt();
    let mut artifacts = artifact::discover(workspace.root()).unwrap();
    artifacts.retain(|artifact| artifact.name() == "norm");
    assert_ne!(artifacts[0].inputs, artifacts[1].inputs);
}

#[test]
fn a_failure_shows_its_message_and_keeps_the_other_results() {
    let workspace = Workspace::unbuilt();
    let result = workspace.build(|artifact| {
        ensure!(artifact.name() != "matmul", "expected a semicolon");
        Ok(Vec::new())
    });
    assert_eq!(
        result.unwrap_err().to_string(),
        "2 of 6 files failed\n\nkernels/matmul/matmul.cu: expected a semicolon"
    );
    assert_eq!(workspace.stale(), MATMUL);
}

#[test]
fn orphans_fail_the_check_until_they_are_removed() {
    let workspace = Workspace::built();
    fs::remove_file(workspace.root().join("kernels/linear/wide_sm90.cu")).unwrap();
    workspace.assert_check_fails(&format!("{WIDE} has no source"));

    update(workspace.root(), &[]).unwrap();
    check(workspace.root()).unwrap();
    let manifest = workspace.root().join("crates/mircuda-ops/images/manifest.json");
    assert!(!read_text(&manifest).unwrap().contains("wide_sm90"));
}

#[test]
fn the_size_limit_covers_all_images_together() {
    let workspace = Workspace::unbuilt();
    workspace.build(|_| Ok(vec![0; MAX_IMAGE_BYTES as usize / 5 + 1])).unwrap();
    workspace.assert_check_fails("the images take 8000005 bytes; the limit is 8000000");
}

#[test]
fn our_names_must_not_come_from_a_registry() {
    let workspace = Workspace::built();
    let lock = |name| format!("[[package]]\nname = \"{name}\"\nsource = \"registry+index\"\n");
    for name in ["mircuda-sys", "libmir"] {
        workspace.write("Cargo.lock", &lock(name));
        workspace.assert_check_fails(&format!("takes {name} from registry+index"));
    }
    workspace.write("Cargo.lock", &lock("libm"));
    check(workspace.root()).unwrap();
}

#[test]
fn two_sources_cannot_share_an_image() {
    let workspace = Workspace::built();
    workspace.write("kernels/linear/norm.cu", "");
    workspace.assert_check_fails("kernels/linear/norm.cu and kernels/rows/norm.cu both compile");
}

#[test]
fn a_damaged_manifest_is_named() {
    let workspace = Workspace::built();
    workspace.write("crates/mircuda/images/manifest.json", "<<<<<<< HEAD\n");
    workspace.assert_check_fails("manifest.json is damaged");
}

#[test]
fn names_select_sources() {
    let workspace = Workspace::unbuilt();
    let artifacts = artifact::discover(workspace.root()).unwrap();
    let selected = select(&artifacts, &["wide_sm90".into()]).unwrap();
    let outputs: Vec<_> = selected.iter().map(|artifact| artifact.output()).collect();
    assert_eq!(outputs, [BINDINGS, WIDE].map(Path::new));

    let error = select(&artifacts, &["wide".into()]).unwrap_err();
    assert_eq!(error.to_string(), "there is no wide.cu under kernels/");
}

#[test]
fn a_portable_image_is_assembled_until_it_passes_and_again_when_it_changes() {
    let workspace = Workspace::built();
    let assembled = |passes: bool| {
        let mut images = Vec::new();
        let outcome = assemble::assemble_with(workspace.root(), &[], |image| {
            images.push(image.strip_prefix(workspace.root())?.display().to_string());
            ensure!(passes, "refused");
            Ok(())
        });
        assert_eq!(outcome.is_ok(), passes);
        images
    };
    assert_eq!(assembled(false), [MATMUL[0]]);
    assert_eq!(assembled(true), [MATMUL[0], NORM[0]]);
    NORM.iter().for_each(|image| workspace.write(image, "changed"));
    assert_eq!(assembled(true), [NORM[0]]);
    assemble(workspace.root(), &[]).unwrap();
    assert!(!workspace.root().join("target").exists());
}
