//! Which modules of a crate use which, going by the paths that they spell.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use itertools::Itertools;
use syn::visit::{self, Visit};
use syn::{Item, ItemMod, ItemUse, UseTree, Visibility};
use walkdir::WalkDir;

type Name = Vec<String>;

/// What one file says, without its inline modules, which hold tests.
#[derive(Default)]
struct Module {
    imports: BTreeMap<String, Name>,
    /// The modules of which it takes every name.
    globs: Vec<Name>,
    defined: BTreeSet<String>,
    /// All but re-exports, which lend a name and use nothing.
    uses: Vec<Name>,
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Const(it) => Some(&it.ident),
            Item::Enum(it) => Some(&it.ident),
            Item::Fn(it) => Some(&it.sig.ident),
            Item::Struct(it) => Some(&it.ident),
            Item::Trait(it) => Some(&it.ident),
            Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.defined.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, _: &ItemMod) {}

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_item_use(&mut self, item: &ItemUse) {
        for (name, path) in leaves(&item.tree, &[]) {
            self.uses.extend(matches!(item.vis, Visibility::Inherited).then(|| path.clone()));
            match name.as_str() {
                "*" => self.globs.push(path),
                _ => drop(self.imports.insert(name, path)),
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.uses.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn leaves(tree: &UseTree, start: &[String]) -> Vec<(String, Name)> {
    let with = |part: &syn::Ident| [start, &[part.to_string()]].concat();
    match tree {
        UseTree::Path(path) => leaves(&path.tree, &with(&path.ident)),
        UseTree::Name(leaf) => vec![(leaf.ident.to_string(), with(&leaf.ident))],
        UseTree::Rename(leaf) => vec![(leaf.rename.to_string(), with(&leaf.ident))],
        UseTree::Glob(_) => vec![("*".into(), start.into())],
        UseTree::Group(group) => group.items.iter().flat_map(|it| leaves(it, start)).collect(),
    }
}

/// Each set of modules that reach each other: siblings, with all that is inside them, and their parent.
pub fn circles(source: &Path) -> Vec<String> {
    let modules = read(source);
    let mut edges = BTreeSet::new();
    for (from, module) in &modules {
        for to in module.uses.iter().filter_map(|path| resolve(&modules, from, path)) {
            let shared = from.iter().zip(&to).take_while(|(from, to)| from == to).count();
            let side = |name: &Name| name.iter().take(shared + 1).join("::");
            edges.extend((*from != to).then(|| (side(from), side(&to))));
        }
    }
    let nodes: BTreeSet<_> = edges.iter().map(|(from, _)| from.clone()).collect();
    for (via, from, to) in itertools::iproduct!(&nodes, &nodes, &nodes) {
        if [(from, via), (via, to)].iter().all(|&(a, b)| edges.contains(&(a.clone(), b.clone()))) {
            edges.insert((from.clone(), to.clone()));
        }
    }
    let reaches = |from: &String, to: &String| edges.contains(&(from.clone(), to.clone()));
    let circle = |a| nodes.iter().filter(|b| reaches(a, b) && reaches(b, a)).join(", ");
    nodes.iter().map(circle).filter(|circle| !circle.is_empty()).unique().collect()
}

fn read(source: &Path) -> BTreeMap<Name, Module> {
    let files = WalkDir::new(source).into_iter().map(|entry| entry.unwrap().into_path());
    let modules = files.filter(|file| file.extension().is_some_and(|it| it == "rs")).map(|file| {
        let stem = Path::new("crate").join(file.strip_prefix(source).unwrap()).with_extension("");
        let mut name: Name = stem.iter().map(|part| part.display().to_string()).collect();
        name.pop_if(|last| ["lib", "main", "mod"].contains(&last.as_str()));
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        (name, module)
    });
    modules.collect()
}

/// The module that defines what `path` names, unless that is in another crate.
fn resolve(modules: &BTreeMap<Name, Module>, from: &Name, path: &[String]) -> Option<Name> {
    let mut at = from.clone();
    for (index, part) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(part)].concat();
        match part.as_str() {
            "crate" => at.truncate(1),
            "super" => drop(at.pop()),
            "self" => {}
            _ if modules.contains_key(&child) => at = child,
            _ if index == 0 => return None,
            _ => return find(modules, &at, part).unwrap_or(Some(at)),
        }
    }
    Some(at)
}

/// Where a name that the module `at` offers is defined, if it is known to offer it.
fn find(modules: &BTreeMap<Name, Module>, at: &Name, name: &str) -> Option<Option<Name>> {
    let Module { imports, globs, defined, .. } = &modules[at];
    if defined.contains(name) {
        return Some(Some(at.clone()));
    }
    let globbed = globs.iter().filter_map(|path| resolve(modules, at, path));
    let mut inner = globbed.filter(|module| module.len() > at.len());
    (imports.get(name).map(|path| resolve(modules, at, path)))
        .or_else(|| inner.find_map(|module| find(modules, &module, name)))
}
