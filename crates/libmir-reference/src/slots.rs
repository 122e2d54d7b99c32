use std::collections::HashMap;

use libmir_runtime::kv::BlockTable;

/// Where a token sits in its sequence.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) table: &'a BlockTable,
    pub(crate) position: usize,
}

/// A value for each token of a paged pool. A slot takes memory once it is written.
pub(crate) struct Slots<T> {
    page_size: usize,
    /// By page and offset.
    values: HashMap<(u32, usize), T>,
}

impl<T: Clone> Slots<T> {
    pub(crate) fn new(page_size: usize) -> Self {
        Self { page_size, values: HashMap::new() }
    }

    pub(crate) fn get(&self, place: Place) -> Option<&T> {
        self.values.get(&self.key(place))
    }

    pub(crate) fn set(&mut self, place: Place, value: T) {
        self.values.insert(self.key(place), value);
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        for offset in 0..self.page_size {
            match self.values.get(&(from, offset)).cloned() {
                Some(value) => self.values.insert((to, offset), value),
                None => self.values.remove(&(to, offset)),
            };
        }
    }

    fn key(&self, Place { table, position }: Place) -> (u32, usize) {
        (table.pages()[position / self.page_size], position % self.page_size)
    }
}
