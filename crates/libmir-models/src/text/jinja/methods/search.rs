//! The methods that look for one string in another. They see through stand-ins.

use std::borrow::Cow;

use minijinja::{ErrorKind, State, Value, value::Tuple};

use super::letters::{is_space, pay_for};
use crate::text::{
    jinja::arguments::{Argument, Result, bind, failure},
    stand_ins::{Revealed, StandIns},
};

struct Search<'a> {
    text: Revealed<'a>,
    stand_ins: &'a StandIns,
    name: &'a str,
    given: &'a [Value],
}

pub(super) fn call(
    state: &State,
    stand_ins: &StandIns,
    text: &str,
    name: &str,
    given: &[Value],
) -> Result<Value> {
    let search = Search { text: stand_ins.reveal(text), stand_ins, name, given };
    match name {
        "split" | "rsplit" => search.split(),
        "partition" | "rpartition" => search.partition(),
        "strip" | "lstrip" | "rstrip" => search.strip(),
        "removeprefix" | "removesuffix" => search.remove(),
        "startswith" | "endswith" => search.has_end(),
        "find" | "rfind" | "index" | "rindex" | "count" => search.find(),
        "replace" => search.replace(state),
        _ => Err(ErrorKind::UnknownMethod.into()),
    }
}

impl Search<'_> {
    fn split(&self) -> Result<Value> {
        let [separator, most] = bind(self.given, ["sep", "maxsplit"])?;
        let (text, count) = (&*self.text.real, most.limit()?.saturating_add(1));
        let backward = self.name == "rsplit";
        let mut pieces: Vec<_> = match separator.given() {
            None => words(text, count, backward),
            Some(_) if backward => text.rsplitn(count, &*self.separator(&separator)?).collect(),
            Some(_) => text.splitn(count, &*self.separator(&separator)?).collect(),
        };
        if backward {
            pieces.reverse();
        }
        Ok(pieces.into_iter().map(|piece| self.value(piece)).collect())
    }

    fn partition(&self) -> Result<Value> {
        let [separator] = bind(self.given, ["sep"])?;
        let (text, separator) = (&*self.text.real, self.separator(&separator)?);
        let (found, otherwise) = match self.name {
            "partition" => (text.find(&*separator), text.len()),
            _ => (text.rfind(&*separator), 0),
        };
        let (start, end) = found.map_or((otherwise, otherwise), |at| (at, at + separator.len()));
        let pieces = [&text[..start], &text[start..end], &text[end..]];
        Ok(Tuple::from(pieces.map(|piece| self.value(piece))).into())
    }

    fn strip(&self) -> Result<Value> {
        let [characters] = bind(self.given, ["chars"])?;
        let set = characters.given().map(|_| self.real(&characters)).transpose()?;
        let is_cut =
            |character| set.as_ref().map_or(is_space(character), |s| s.contains(character));
        Ok(self.value(match self.name {
            "lstrip" => self.text.real.trim_start_matches(is_cut),
            "rstrip" => self.text.real.trim_end_matches(is_cut),
            _ => self.text.real.trim_matches(is_cut),
        }))
    }

    fn remove(&self) -> Result<Value> {
        let [end] = bind(self.given, ["affix"])?;
        let (text, end) = (&*self.text.real, &*self.real(&end)?);
        let rest = if self.name == "removeprefix" {
            text.strip_prefix(end)
        } else {
            text.strip_suffix(end)
        };
        Ok(self.value(rest.unwrap_or(text)))
    }

    fn has_end(&self) -> Result<Value> {
        let [affix, start, end] = bind(self.given, ["affix", "start", "end"])?;
        let affixes = match affix.required()? {
            one if one.as_str().is_some() => vec![one.clone()],
            several => several.try_iter()?.collect(),
        };
        let Some((_, text)) = self.window(&start, &end)? else { return Ok(false.into()) };
        for one in affixes {
            let one =
                self.stand_ins.reveal(one.as_str().ok_or_else(|| affix.invalid("text"))?).real;
            if if self.name == "startswith" {
                text.starts_with(&*one)
            } else {
                text.ends_with(&*one)
            } {
                return Ok(true.into());
            }
        }
        Ok(false.into())
    }

    fn find(&self) -> Result<Value> {
        let [wanted, start, end] = bind(self.given, ["sub", "start", "end"])?;
        let (wanted, window) = (&*self.real(&wanted)?, self.window(&start, &end)?);
        if self.name == "count" {
            return Ok(window.map_or(0, |(_, text)| text.matches(wanted).count()).into());
        }
        let index = window.and_then(|(first, text)| {
            let at =
                if self.name.starts_with('r') { text.rfind(wanted) } else { text.find(wanted) };
            Some(first + text[..at?].chars().count())
        });
        match index {
            None if self.name.ends_with("index") => Err(failure("the substring is not found")),
            _ => Ok(index.map_or(-1, |index| index as i64).into()),
        }
    }

    fn replace(&self, state: &State) -> Result<Value> {
        let [old, new, most] = bind(self.given, ["old", "new", "count"])?;
        let (old, new, count) = (&*self.real(&old)?, new.text()?, most.limit()?.saturating_add(1));
        let pieces = self.text.real.splitn(count, old).map(|piece| self.text.stored(piece));
        let pieces: Vec<_> = pieces.collect();
        pay_for(state, (pieces.len() - 1).saturating_mul(new.len()))?;
        Ok(pieces.join(new).into())
    }

    /// The characters from `start` to `end`, which count as in a slice, and the index of the first.
    fn window(&self, start: &Argument, end: &Argument) -> Result<Option<(usize, &str)>> {
        let text = &*self.text.real;
        let length = text.chars().count();
        let index = |index: i64| {
            usize::try_from(index).unwrap_or(length.saturating_sub(index.unsigned_abs() as usize))
        };
        let start = start.integer()?.map_or(0, index);
        let end = end.integer()?.map_or(length, index).min(length);
        let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(at, _)| at);
        Ok((start <= end).then(|| (start, &text[offset(start)..offset(end)])))
    }

    fn value(&self, piece: &str) -> Value {
        self.text.stored(piece).into()
    }

    fn real<'b>(&self, argument: &'b Argument) -> Result<Cow<'b, str>> {
        Ok(self.stand_ins.reveal(argument.text()?).real)
    }

    fn separator<'b>(&self, argument: &'b Argument) -> Result<Cow<'b, str>> {
        Some(self.real(argument)?)
            .filter(|s| !s.is_empty())
            .ok_or_else(|| argument.invalid("some text"))
    }
}

/// At most `count` words from one end. The last of them holds the rest of the text.
fn words(mut text: &str, count: usize, backward: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if backward {
            text.trim_end_matches(is_space)
        } else {
            text.trim_start_matches(is_space)
        };
        let cut = match backward {
            true => text.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => text.split_once(is_space),
        };
        let Some((word, rest)) = cut.filter(|_| words.len() + 1 < count) else {
            words.extend(Some(text).filter(|text| !text.is_empty()));
            return words;
        };
        words.push(word);
        text = rest;
    }
}
