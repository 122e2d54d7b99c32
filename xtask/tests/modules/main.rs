//! No module of a crate depends on another in a circle.

mod graph;

use std::fs;

use tempfile::TempDir;

#[test]
fn no_crate_has_a_circle() {
    let mut circles = Vec::new();
    let crates = fs::read_dir("../crates").unwrap().map(|entry| entry.unwrap().path());
    for folder in crates.chain(["../xtask".into()]) {
        let found = graph::circles(&folder.join("src")).into_iter();
        circles.extend(found.map(|circle| format!("{}: {circle}", folder.display())));
    }
    assert!(circles.is_empty(), "these modules use each other:\n{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_through_exports_and_folders() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    let write = |file, text| fs::write(folder.path().join(file), text).unwrap();
    write("lib.rs", "mod a; mod b; mod c; pub use a::A as First; pub use b::*;");
    write("a.rs", "use crate::{B, c};");
    write("b/mod.rs", "mod inner; pub use inner::B;");
    write("c.rs", "#[cfg(test)] mod tests { use crate::First; }");
    write("b/inner.rs", "pub struct B;");
    assert_eq!(graph::circles(folder.path()), [""; 0]);
    write("b/inner.rs", "pub struct B(crate::First);");
    assert_eq!(graph::circles(folder.path()), ["crate::a, crate::b"]);
    write("b/mod.rs", "mod inner; use inner::Part; pub struct B(Part);");
    write("b/inner.rs", "use super::B;");
    assert_eq!(graph::circles(folder.path()), ["crate::b, crate::b::inner"]);
}
