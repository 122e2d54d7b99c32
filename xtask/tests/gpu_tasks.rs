//! Runs `gpu-test`, `gpu-bundle` and `dist` on a miniature workspace whose GPU tests need no GPU.

mod support;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use flate2::read::GzDecoder;
use support::{Workspace, expect_exit};

const READS_A_FIXTURE: &str = r#"
    #[test] #[ignore] fn reads_a_fixture() { std::fs::read("../../fixtures/data").unwrap(); }
    #[test] fn needs_no_gpu() { panic!(); }
"#;
const FAILS_UNDER_A_RUNNER: &str = r#"
    #[test] #[ignore] fn runs_mir() {
        assert!(std::env::var("UNDER_RUNNER").is_err());
        let mir = std::env::var("MIR").unwrap_or(env!("CARGO_BIN_EXE_mir").into());
        assert!(std::process::Command::new(mir).status().unwrap().success());
    }
"#;
const FILES: [(&str, &str); 14] = [
    ("Cargo.toml", "[workspace]\nmembers = ['crates/*']\nresolver = '3'"),
    ("CHANGELOG.md", ""),
    ("LICENSE", ""),
    ("README.md", ""),
    ("bench/run", ""),
    ("docs/cli.md", ""),
    ("fixtures/data", ""),
    ("crates/libmir-cli/Cargo.toml", "[package]\nname = 'libmir-cli'\nedition = '2024'"),
    ("crates/libmir-cli/src/bin/mir.rs", "fn main() {}"),
    ("crates/libmir-cli/tests/gpu/main.rs", FAILS_UNDER_A_RUNNER),
    ("crates/mircuda/Cargo.toml", "[package]\nname = 'mircuda'\nedition = '2024'"),
    ("crates/mircuda/benches/speed.rs", ""),
    ("crates/mircuda/tests/gpu/main.rs", READS_A_FIXTURE),
    ("crates/mircuda/tests/host.rs", "compile_error!(\"only the GPU tests are built\");"),
];

fn unpack(workspace: &Workspace, archive: &str, folder: &str) -> PathBuf {
    let file = File::open(workspace.path(archive)).unwrap();
    tar::Archive::new(GzDecoder::new(file)).unpack(workspace.path(folder)).unwrap();
    workspace.path(folder)
}

#[test]
fn gpu_test_runs_the_ignored_tests_of_the_chosen_crates() {
    let workspace = Workspace::new(&FILES);
    let one = expect_exit(0, &mut workspace.xtask(&["gpu-test", "-p", "mircuda"]));
    assert!(one.contains("reads_a_fixture") && !one.contains("runs_mir"), "{one}");

    let all = expect_exit(1, workspace.xtask(&["gpu-test"]).env("UNDER_RUNNER", "1"));
    assert!(all.contains("reads_a_fixture") && all.contains("runs_mir"), "{all}");

    let unknown = expect_exit(1, &mut workspace.xtask(&["gpu-test", "-p", "other"]));
    assert!(unknown.contains("other has no GPU tests; these crates do: libmir-cli, mircuda"));
}

#[test]
fn a_bundle_runs_on_its_own() {
    let workspace = Workspace::new(&FILES);
    expect_exit(0, &mut workspace.xtask(&["gpu-bundle"]));
    expect_exit(0, &mut workspace.xtask(&["gpu-bundle", "-p", "mircuda", "--out", "one.tar.gz"]));
    let all = unpack(&workspace, "built/gpu-bundle.tar.gz", "all crates");
    let one = unpack(&workspace, "one.tar.gz", "one crate");
    for source in ["built", "fixtures"] {
        fs::remove_dir_all(workspace.path(source)).unwrap();
    }
    assert!(one.join("bin/mir").exists() && one.join("crates/mircuda/benches/speed").exists());
    assert!(one.join("bench/run").exists() && !all.join("crates/mircuda/benches").exists());
    let missing = expect_exit(2, Command::new(one.join("run-tests")).arg("libmir-cli"));
    assert!(missing.contains("no tests of libmir-cli"), "{missing}");

    let run_tests = || Command::new(all.join("run-tests"));
    assert_eq!(expect_exit(0, &mut run_tests()).matches("1 passed").count(), 2);
    assert_eq!(expect_exit(0, run_tests().arg("runs_mir")).matches("1 passed").count(), 1);
    assert!(!expect_exit(0, run_tests().arg("mircuda")).contains("runs_mir"));

    let failure = expect_exit(1, run_tests().env("RUNNER", "env UNDER_RUNNER=1"));
    assert!(failure.contains("1 passed") && failure.ends_with("failed: libmir-cli\n"), "{failure}");
}

#[test]
fn a_release_runs_on_its_own() {
    let workspace = Workspace::new(&FILES);
    expect_exit(0, &mut workspace.xtask(&["dist"]));
    let name = format!("mir-{}-{}-linux", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let release = unpack(&workspace, &format!("built/{name}.tar.gz"), "elsewhere").join(name);
    fs::remove_dir_all(workspace.path("built")).unwrap();
    expect_exit(0, &mut Command::new(release.join("mir")));
    assert!(release.join("LICENSE").exists() && release.join("docs/cli.md").exists());
}
