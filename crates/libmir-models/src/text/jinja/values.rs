//! Bounds the depth and the size of a template's values.
//!
//! Dropping, comparing or printing a value recurses, and an overflow of the stack would abort the
//! process. So each container is measured as it is made: it is copied, since a lazy one hides what
//! it holds, and then knows its depth. Namespaces and loops change, and so go in no other value.

use std::sync::Arc;

use minijinja::{
    Environment, State, Value, functions,
    value::{DynObject, Enumerator, Object, ObjectRepr, Tuple, ValueOrKwargs},
};

use super::arguments::{Result, failure};

/// The names of a filter and two tests, which no template can spell.
pub(super) const MEASURE: &str = "$measure";
pub(super) const UNMEASURED: &str = "$unmeasured";
pub(super) const STORABLE: &str = "$storable";

const MAX_DEPTH: usize = 128;
/// Of items and bytes together. A list can hold one value many times, at almost no cost until it
/// is printed.
const MAX_SIZE: usize = 1 << 28;
const ITEMS_PER_STEP: usize = 4;

/// Pays for copying so many items.
type Pay<'a> = dyn FnMut(usize) -> Result<()> + 'a;

#[derive(Clone, Copy, Debug)]
struct Extent {
    depth: usize,
    size: usize,
}

#[derive(Debug)]
struct Measured {
    items: DynObject,
    extent: Extent,
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.items.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.items.enumerate()
    }
}

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter(MEASURE, measure_for);
    environment.add_test(UNMEASURED, |value: &Value| {
        value.as_object().is_some_and(|object| !is_mutable(object) && !is_measured(object))
    });
    environment
        .add_test(STORABLE, |state: &State, value: &Value| measure_for(state, value).map(|_| true));
    environment.add_function("namespace", |state: &State, members: Option<ValueOrKwargs>| {
        members.clone().map(|members| measure_for(state, &members.into_value())).transpose()?;
        functions::namespace(members)
    });
}

/// An equal value that knows its depth, at the cost of the template's steps.
pub(super) fn measure_for(state: &State, value: &Value) -> Result<Value> {
    measure(value, &mut |items| state.consume_fuel(items.div_ceil(ITEMS_PER_STEP) as u64))
}

pub(super) fn measure(value: &Value, pay: &mut Pay) -> Result<Value> {
    Ok(measure_within(value, MAX_DEPTH, pay)?.0)
}

fn measure_within(value: &Value, room: usize, pay: &mut Pay) -> Result<(Value, Extent)> {
    let Some(object) = value.as_object().filter(|_| !is_callable(value)) else {
        return Ok((
            value.clone(),
            Extent { depth: 0, size: value.as_str().map_or(0, str::len) + 1 },
        ));
    };
    let known = object.downcast_ref::<Measured>().map(|measured| measured.extent);
    if known.map_or(1, |extent| extent.depth) > room {
        return Err(failure(format!("a value is nested more than {MAX_DEPTH} deep")));
    } else if let Some(extent) = known {
        return Ok((value.clone(), extent));
    } else if is_mutable(object) {
        return Err(failure("a namespace, a loop or a cycler cannot be put in another value"));
    }

    // A lazy list may be far longer than any that fits in memory.
    pay(object.enumerator_len().unwrap_or(0))?;
    let mut extent = Extent { depth: 1, size: 1 };
    let mut measure_item = |item: Value| {
        let (item, Extent { depth, size }) = measure_within(&item, room - 1, pay)?;
        extent = Extent { depth: extent.depth.max(depth + 1), size: extent.size + size };
        if extent.size > MAX_SIZE {
            return Err(failure(format!("a value holds more than {MAX_SIZE} items and bytes")));
        }
        Ok(item)
    };
    let copy = if object.repr() == ObjectRepr::Map {
        let pairs = object.try_iter_pairs().into_iter().flatten();
        let pairs = pairs.map(|(key, item)| Ok((measure_item(key)?, measure_item(item)?)));
        Value::from_pairs(pairs.collect::<Result<Vec<_>>>()?)
    } else {
        let items = value.try_iter()?.checked().map(|item| measure_item(item?));
        let items = items.collect::<Result<Vec<_>>>()?;
        if value.is_tuple() { Tuple::new(items).into() } else { items.into() }
    };
    // minijinja knows these two by their type, so they are measured anew each time.
    let measured = match copy.as_object() {
        _ if is_a(object, "GroupTuple") => value.clone(),
        Some(items) if !value.is_tuple() => {
            Value::from_object(Measured { items: items.clone(), extent })
        }
        _ => copy,
    };
    Ok((measured, extent))
}

pub(super) fn is_callable(value: &Value) -> bool {
    value.as_object().is_some_and(|object| is_a(object, "Macro") || is_a(object, "BoxedFunction"))
}

fn is_measured(object: &DynObject) -> bool {
    object.downcast_ref::<Measured>().is_some()
}

fn is_mutable(object: &DynObject) -> bool {
    object.repr() == ObjectRepr::Plain
        || ["Namespace", "Loop", "Module"].iter().any(|name| is_a(object, name))
}

/// minijinja keeps its own types private.
fn is_a(object: &DynObject, name: &str) -> bool {
    object.type_name().rsplit("::").next() == Some(name)
}
