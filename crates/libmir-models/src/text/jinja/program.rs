//! Compiles a template, and changes the instructions that minijinja has no setting for.

use std::{collections::BTreeMap, sync::Arc};

use minijinja::{
    AutoEscape, Environment, Value,
    machinery::{self, CompiledTemplate, Instruction, Instructions, TemplateConfig},
    syntax::SyntaxConfig,
};

use super::{arguments::Result, operators, values};

/// A filter or test with this id is looked up by its name.
const BY_NAME: u8 = u8::MAX;

pub(super) struct Program<'a> {
    main: Instructions<'a>,
    blocks: BTreeMap<&'a str, Instructions<'a>>,
}

impl<'a> Program<'a> {
    /// With `has_stand_ins`, comparisons go through the tests of the same names.
    pub(super) fn compile(source: &'a str, has_stand_ins: bool) -> Result<Self> {
        let config = TemplateConfig {
            syntax_config: SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?,
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        let compiled = CompiledTemplate::new("template", source, &config)?;
        let blocks = compiled.blocks.iter().map(|(&name, code)| (name, patch(code, has_stand_ins)));
        Ok(Self { main: patch(&compiled.instructions, has_stand_ins), blocks: blocks.collect() })
    }

    pub(super) fn run(&self, environment: &Environment, context: Value) -> Result<String> {
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        let Self { main, blocks } = self;
        machinery::eval(environment, main, context, blocks, &mut output, AutoEscape::None)?;
        Ok(text)
    }
}

fn patch<'a>(code: &Instructions<'a>, has_stand_ins: bool) -> Instructions<'a> {
    use Instruction::{BuildMacro, Iterate, Jump, JumpIfFalse, JumpIfFalseOrPop, JumpIfTrueOrPop};
    let originals = || (0..).map_while(|index| code.get(index));
    let mut starts = vec![0];
    for original in originals() {
        let start = starts[starts.len() - 1];
        starts.push(start + replacement(original.clone(), start, has_stand_ins).len() as u32);
    }

    let mut patched = Instructions::new(code.name(), code.source());
    for (mut moved, index) in originals().cloned().zip(0..) {
        if let Jump(to)
        | JumpIfFalse(to)
        | JumpIfFalseOrPop(to)
        | JumpIfTrueOrPop(to)
        | Iterate(to)
        | BuildMacro(_, to, _) = &mut moved
        {
            *to = starts[*to as usize];
        }
        let line = code.get_line(index).map_or(1, |line| line as u16);
        for instruction in replacement(moved, starts[index as usize], has_stand_ins) {
            patched.add_with_line(instruction, line);
        }
    }
    patched
}

/// What runs in the place of `original`, from the position `start` on.
fn replacement(original: Instruction, start: u32, has_stand_ins: bool) -> Vec<Instruction> {
    use Instruction::*;
    let filter = |name, arguments| ApplyFilter(name, Some(arguments), BY_NAME);
    let test = |name, arguments| PerformTest(name, Some(arguments), BY_NAME);
    match original {
        Rem => vec![filter(operators::PERCENT, 2)],
        Eq if has_stand_ins => vec![test("eq", 2)],
        Ne if has_stand_ins => vec![test("ne", 2)],
        In if has_stand_ins => vec![test("in", 2)],
        SetAttr(_) => vec![Swap, DupTop, test(values::STORABLE, 1), DiscardTop, Swap, original],
        // Whatever may make a container. A string skips the filter, which would count its bytes.
        BuildList(_) | BuildTuple(_) | BuildMap(_) | Slice | Add | Mul | ApplyFilter(..)
        | CallFunction(..) | CallMethod(..) | CallObject(_) => {
            let skip = JumpIfFalse(start + 5);
            vec![original, DupTop, test(values::UNMEASURED, 1), skip, filter(values::MEASURE, 1)]
        }
        _ => vec![original],
    }
}
