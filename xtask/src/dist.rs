//! Packs a release: one folder with `mir`, its manual and the license.

use std::env::consts::{ARCH, OS};
use std::path::PathBuf;

use anyhow::Result;
use cargo_metadata::Metadata;

use crate::archive::Archive;
use crate::gpu::build_mir;

const DOCUMENTS: [&str; 4] = ["CHANGELOG.md", "LICENSE", "README.md", "docs"];

/// Packs `mir`, or else a release build of it.
pub fn pack(workspace: &Metadata, mir: Option<PathBuf>, out: Option<PathBuf>) -> Result<()> {
    let mir = mir.map_or_else(|| build_mir(workspace), Ok)?;
    let folder = format!("mir-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let out =
        out.unwrap_or_else(|| workspace.target_directory.join(format!("{folder}.tar.gz")).into());
    let root = workspace.workspace_root.as_std_path();
    let written = Archive::write(&out, |archive| {
        archive.add_program(&format!("{folder}/mir"), &mir)?;
        DOCUMENTS
            .iter()
            .try_for_each(|name| archive.add(&format!("{folder}/{name}"), &root.join(name)))
    });
    written.map(drop)
}
