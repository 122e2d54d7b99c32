//! Reads the rows of a tensor from its bytes, as they were before they were converted.

use mircuda_types::Encoding;

use super::fields::Groups;
use super::order::Order;
use super::types::{Coding, Content, GgmlType};

/// How a tensor's bytes give its elements. All axes but the last count as rows.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) kind: &'static GgmlType,
    /// They are whole blocks.
    pub(crate) columns: usize,
    /// The first element of a view.
    pub(crate) first: usize,
    pub(crate) row_order: Option<Order>,
    pub(crate) column_order: Option<Order>,
    /// Makes each value of the one that is stored.
    pub(crate) restore: Option<fn(f32) -> f32>,
}

/// Memory for the codes and scales of one row.
struct Scratch {
    codes: Vec<u8>,
    scales: Vec<f32>,
    biases: Vec<f32>,
}

impl Rows {
    /// Those of a tensor that the converter has left as it was.
    pub(crate) fn new(kind: &'static GgmlType, columns: usize) -> Self {
        Self { kind, columns, first: 0, row_order: None, column_order: None, restore: None }
    }

    /// Whether the bytes are plain numbers, in order.
    pub(crate) fn are_plain(&self) -> bool {
        let is_moved = self.row_order.or(self.column_order).is_some();
        self.kind.dtype().is_some() && !is_moved && self.restore.is_none()
    }

    /// The encoding in which [`visit_codes`](Self::visit_codes) gives exactly the values, if any does.
    pub(crate) fn encoding(&self) -> Option<Encoding> {
        let Content::Codes(coding) = &self.kind.content else { return None };
        let keeps_groups = self.column_order.is_none_or(|order| order.keeps(coding.group_size));
        coding.encoding().filter(|_| keeps_groups && self.restore.is_none())
    }

    /// What so many elements take in the file.
    pub(crate) fn stored_bytes(&self, elements: usize) -> usize {
        elements / self.kind.elements * self.kind.bytes
    }

    /// Passes `visit` each of `targets` with the codes and scales of a row, from row `first` on.
    pub(crate) fn visit_codes<T>(
        &self,
        bytes: &[u8],
        first: usize,
        targets: impl Iterator<Item = T>,
        visit: impl Fn(T, &Groups),
    ) {
        let Content::Codes(coding) = &self.kind.content else { return };
        let mut scratch = Scratch::new(self.columns, coding);
        for (row, target) in (self.first / self.columns + first..).zip(targets) {
            let groups = scratch.decode(self.kind, coding, self.stored_row(bytes, row));
            if let Some(order) = self.column_order {
                order.restore(1, groups.codes);
                order.restore(coding.group_size, groups.scales);
                order.restore(coding.group_size, groups.biases);
            }
            visit(target, &groups);
        }
    }

    /// Copies the values from element `first` on.
    pub(crate) fn copy<T>(
        &self,
        bytes: &[u8],
        first: usize,
        mut out: &mut [T],
        convert: fn(&mut [T], &[f32]),
    ) {
        let (mut values, mut scratch) = (vec![0.0; self.columns], None);
        let mut index = self.first + first;
        while !out.is_empty() {
            self.read_row(bytes, index / self.columns, &mut scratch, &mut values);
            let values = &values[index % self.columns..];
            let (part, rest) = out.split_at_mut(values.len().min(out.len()));
            convert(part, &values[..part.len()]);
            (index, out) = (index + part.len(), rest);
        }
    }

    fn read_row(&self, bytes: &[u8], row: usize, scratch: &mut Option<Scratch>, out: &mut [f32]) {
        let stored = self.stored_row(bytes, row);
        match &self.kind.content {
            Content::Float(_, read) => {
                let numbers = stored.chunks_exact(self.kind.bytes);
                out.iter_mut().zip(numbers).for_each(|(value, number)| *value = read(number));
            }
            Content::Codes(coding) => {
                let scratch = scratch.get_or_insert_with(|| Scratch::new(self.columns, coding));
                coding.widen(&scratch.decode(self.kind, coding, stored), out);
            }
        }
        if let Some(order) = self.column_order {
            order.restore(1, out);
        }
        if let Some(restore) = self.restore {
            out.iter_mut().for_each(|value| *value = restore(*value));
        }
    }

    fn stored_row<'a>(&self, bytes: &'a [u8], row: usize) -> &'a [u8] {
        let len = self.stored_bytes(self.columns);
        &bytes[self.row_order.map_or(row, |order| order.stored(row)) * len..][..len]
    }
}

impl Scratch {
    fn new(columns: usize, coding: &Coding) -> Self {
        let groups = columns / coding.group_size;
        Self { codes: vec![0; columns], scales: vec![0.0; groups], biases: vec![0.0; groups] }
    }

    fn decode(&mut self, kind: &GgmlType, coding: &Coding, row: &[u8]) -> Groups<'_> {
        let (Self { codes, scales, biases }, groups) = (self, kind.elements / coding.group_size);
        codes.fill(0);
        let blocks = row.chunks_exact(kind.bytes).zip(codes.chunks_exact_mut(kind.elements));
        let factors = scales.chunks_exact_mut(groups).zip(biases.chunks_exact_mut(groups));
        for ((block, codes), (scales, biases)) in blocks.zip(factors) {
            (coding.decode)(block, Groups { codes, scales, biases });
        }
        Groups { codes, scales, biases }
    }
}
