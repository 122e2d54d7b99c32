//! A reply as a list of blocks, of which only the last grows. Two of the APIs see it so.

use libmir_runtime::{Delta, Event, FinishReason};

use super::reply::new_id;
use crate::error::{Error, Result};

#[derive(PartialEq)]
pub enum Kind {
    Text,
    Reasoning,
    /// Of the tool with this name. The block's text is its arguments.
    Call(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Open,
    Whole,
    CutOff,
}

pub struct Block {
    /// Without a prefix.
    pub id: String,
    pub kind: Kind,
    pub text: String,
    pub status: Status,
}

/// What has just happened to the last block.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Opened,
    Grown(&'a str),
    Closed,
}

#[derive(Default)]
pub struct Transcript {
    pub blocks: Vec<Block>,
    pub reason: Option<FinishReason>,
}

impl Transcript {
    /// Tells of each change, with the block and its index.
    pub fn add(
        &mut self,
        event: Event,
        tell: &mut impl FnMut(Change, usize, &Block),
    ) -> Result<()> {
        for delta in event.deltas() {
            match delta {
                Delta::Answer(text) => self.grow(Some(Kind::Text), text, tell),
                Delta::Reasoning(text) => self.grow(Some(Kind::Reasoning), text, tell),
                Delta::Arguments(text) => self.grow(None, text, tell),
                Delta::Call(name) => self.open(Kind::Call(name.clone()), tell),
                Delta::CallEnd => self.close(Status::Whole, tell),
                _ => {}
            }
        }
        if let Event::Finished { outcome, .. } = event {
            let reason = *self.reason.insert(outcome.map_err(Error::of_answer)?);
            self.close(if reason.is_cut_off() { Status::CutOff } else { Status::Whole }, tell);
        }
        Ok(())
    }

    pub fn is_cut_off(&self) -> bool {
        self.reason.is_some_and(FinishReason::is_cut_off)
    }

    fn grow(
        &mut self,
        kind: Option<Kind>,
        text: &str,
        tell: &mut impl FnMut(Change, usize, &Block),
    ) {
        if let Some(kind) =
            kind.filter(|kind| self.blocks.last().is_none_or(|last| last.kind != *kind))
        {
            self.open(kind, tell);
        }
        self.change(Change::Grown(text), |last| last.text += text, tell);
    }

    fn open(&mut self, kind: Kind, tell: &mut impl FnMut(Change, usize, &Block)) {
        self.close(Status::Whole, tell);
        self.blocks.push(Block { id: new_id(""), kind, text: String::new(), status: Status::Open });
        self.change(Change::Opened, |_| (), tell);
    }

    fn close(&mut self, status: Status, tell: &mut impl FnMut(Change, usize, &Block)) {
        self.change(Change::Closed, |last| last.status = status, tell);
    }

    fn change(
        &mut self,
        change: Change,
        apply: impl FnOnce(&mut Block),
        tell: &mut impl FnMut(Change, usize, &Block),
    ) {
        let last = self.blocks.iter_mut().enumerate().next_back();
        if let Some((index, last)) = last.filter(|(_, last)| last.status == Status::Open) {
            apply(last);
            tell(change, index, last);
        }
    }
}
