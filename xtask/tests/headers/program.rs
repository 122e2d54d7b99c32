//! Compiles and runs `call.c`.

use std::fs::{self, File};
use std::process::Command;

use tempfile::TempDir;

/// The shared headers, compiled for the host.
pub struct Headers(TempDir);

impl Headers {
    pub fn compile() -> Self {
        let folder = TempDir::new().unwrap();
        // Outside a build script, cc must be told what cargo would have told it.
        let host = String::from_utf8(run(Command::new("rustc").arg("--print=host-tuple"))).unwrap();
        let mut compiler = cc::Build::new()
            .host(host.trim())
            .target(host.trim())
            .opt_level(1)
            .debug(false)
            .cargo_metadata(false)
            .std("c11")
            .warnings_into_errors(true)
            .include("../kernels/include")
            .get_compiler()
            .to_command();
        // Undefined behaviour, such as too wide a shift, stops the program. Traps need no library.
        compiler.args(["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]);
        run(compiler.args(["tests/headers/call.c", "-lm", "-o"]).arg(folder.path().join("call")));
        Self(folder)
    }

    /// The function's result for each list of arguments. Floats are given and returned as bits.
    pub fn call<const N: usize>(&self, function: &str, arguments: &[[u32; N]]) -> Vec<u32> {
        assert!(!arguments.is_empty());
        let input = self.0.path().join("arguments");
        fs::write(&input, bytemuck::cast_slice(arguments.as_flattened())).unwrap();
        let mut program = Command::new(self.0.path().join("call"));
        program.arg(function).arg(N.to_string()).stdin(File::open(input).unwrap());
        let results = bytemuck::pod_collect_to_vec(&run(&mut program));
        assert_eq!(results.len(), arguments.len());
        results
    }

    /// Asserts that `is_right(arguments, result)` holds for each list of arguments.
    #[track_caller]
    pub fn check<const N: usize>(
        &self,
        function: &str,
        arguments: impl IntoIterator<Item = [u32; N]>,
        mut is_right: impl FnMut([u32; N], u32) -> bool,
    ) {
        let arguments: Vec<_> = arguments.into_iter().collect();
        for (&arguments, result) in arguments.iter().zip(self.call(function, &arguments)) {
            assert!(is_right(arguments, result), "{function}{arguments:?} gave {result}");
        }
    }
}

fn run(command: &mut Command) -> Vec<u8> {
    let program = command.get_program().display().to_string();
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {program}: {error}"));
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{program}: {}\n{message}", output.status);
    output.stdout
}
