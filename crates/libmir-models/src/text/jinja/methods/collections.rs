//! The methods of lists and dictionaries.

use minijinja::{
    ErrorKind, Value,
    value::{Tuple, ValueKind},
};

use crate::text::{
    jinja::{
        arguments::{Result, bind, failure},
        operators::is_equal,
    },
    stand_ins::StandIns,
};

pub(super) fn call(
    stand_ins: &StandIns,
    value: &Value,
    name: &str,
    given: &[Value],
) -> Result<Value> {
    use ValueKind::{Map, Seq};
    let pairs = || value.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten();
    Ok(match (value.kind(), name) {
        (Map | Seq, "copy") => value.clone(),
        (Map, "keys") => pairs().map(|(key, _)| key).collect(),
        (Map, "values") => pairs().map(|(_, item)| item).collect(),
        (Map, "items") => {
            pairs().map(|(key, item)| Value::from(Tuple::from([key, item]))).collect()
        }
        (Map, "get") => {
            let [key, default] = bind(given, ["key", "default"])?;
            let item = value.get_item(key.required()?)?;
            if item.is_undefined() { default.value.unwrap_or(().into()) } else { item }
        }
        (Seq, "count" | "index") => {
            let [wanted] = bind(given, ["value"])?;
            let (wanted, mut items) = (wanted.required()?, value.try_iter()?);
            let is_wanted = |item: &Value| is_equal(item, wanted, stand_ins);
            if name == "count" {
                return Ok(items.filter(is_wanted).count().into());
            }
            let index = items.position(|item| is_wanted(&item));
            index.ok_or_else(|| failure("the value is not in the list"))?.into()
        }
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}
