//! What NVRTC is given.

use std::ffi::CString;
use std::path::PathBuf;

use mircuda_sys as sys;

use crate::{Error, KernelPath, Result};

/// CUDA C++ for [`Compiler::compile`](crate::Compiler::compile).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    name: &'static str,
    text: &'static str,
}

impl KernelSource {
    /// Source `text`, which the compiler's messages call `name`.
    pub const fn new(name: &'static str, text: &'static str) -> Self {
        Self { name, text }
    }

    pub(super) fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn compile(&self, flags: &[String]) -> Result<Vec<u8>> {
        let text = self.text.strip_prefix('\u{feff}').unwrap_or(self.text);
        let flags = flags.iter().map(|flag| c_string(flag)).collect::<Result<Vec<_>>>()?;
        Ok(sys::nvrtc::compile(&c_string(self.name)?, &c_string(text)?, &flags)?)
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error::invalid("kernel source or option", error.to_string()))
}

/// Embeds a `.cu` file as a [`KernelSource`]. As with `include_str!`, the path is relative to the
/// Rust file.
#[macro_export]
macro_rules! cuda_kernel_file {
    ($path:expr $(,)?) => {
        $crate::KernelSource::new($path, ::core::include_str!($path))
    };
}

/// How NVRTC compiles a source. The default is C++20 with exact arithmetic.
///
/// Headers such as `cuda_bf16.h` are looked for in the include paths, and then in the toolkit at
/// `$CUDA_HOME` or `/usr/local/cuda`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompileOptions {
    /// Preprocessor names and their values.
    pub defines: Vec<(String, String)>,
    /// Folders of headers.
    pub include_paths: Vec<PathBuf>,
    /// Any other options of NVRTC, such as `--use_fast_math`.
    pub flags: Vec<String>,
}

impl CompileOptions {
    /// Adds a preprocessor definition.
    #[must_use]
    pub fn with_define(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.defines.push((name.into(), value.to_string()));
        self
    }

    /// Adds a folder of headers.
    #[must_use]
    pub fn with_include_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.include_paths.push(folder.into());
        self
    }

    /// Adds an option of NVRTC.
    #[must_use]
    pub fn with_flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// The target is machine code: PTX from an NVRTC newer than the driver would not load.
    pub(super) fn command_line(&self, (major, minor): (u32, u32), path: KernelPath) -> Vec<String> {
        let features = if path == KernelPath::Tuned { "a" } else { "" };
        let toolkit =
            PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let toolkit_headers = [toolkit.join("include"), toolkit.join("include/cccl")];
        let folders = self.include_paths.iter().chain(&toolkit_headers);

        let mut line = vec![format!("-arch=sm_{major}{minor}{features}")];
        if !self.flags.iter().any(|flag| flag.trim_start_matches('-').starts_with("std=")) {
            line.push("-std=c++20".to_owned());
        }
        line.extend(self.defines.iter().map(|(name, value)| format!("-D{name}={value}")));
        line.extend(folders.map(|folder| format!("-I{}", folder.display())));
        line.extend(self.flags.iter().cloned());
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_become_a_command_line() {
        let options = CompileOptions::default()
            .with_define("TILE", 64)
            .with_include_path("mine")
            .with_flag("-G");
        let line = options.command_line((9, 0), KernelPath::Tuned);
        assert_eq!(line[..4], ["-arch=sm_90a", "-std=c++20", "-DTILE=64", "-Imine"]);
        assert_eq!(line.last().unwrap(), "-G");
        assert_eq!(options.command_line((12, 0), KernelPath::Portable)[0], "-arch=sm_120");
    }

    #[test]
    fn a_chosen_dialect_replaces_the_default() {
        let options = CompileOptions::default().with_flag("--std=c++17");
        let line = options.command_line((8, 0), KernelPath::Portable);
        assert_eq!(line.iter().filter(|flag| flag.contains("-std=")).count(), 1);
    }
}
