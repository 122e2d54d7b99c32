use std::ops::Range;

use mircuda_sys as sys;

/// The addresses of one allocation that kernels may still be writing, with any between them.
#[derive(Debug, Default)]
pub(crate) struct Written(Option<Range<sys::DeviceAddress>>);

impl Written {
    pub(crate) fn add(&mut self, range: Range<sys::DeviceAddress>) {
        let Range { start, end } = self.0.take().unwrap_or(range.clone());
        self.0 = Some(start.min(range.start)..end.max(range.end));
    }

    /// Whether any lie in `range`. If so they are forgotten, since the caller then waits for all.
    pub(crate) fn take(&mut self, range: &Range<sys::DeviceAddress>) -> bool {
        self.0.take_if(|written| written.start < range.end && range.start < written.end).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_read_of_written_memory_waits_and_only_once() {
        let mut written = Written::default();
        assert!(!written.take(&(0..100)));
        written.add(40..50);
        written.add(20..30);
        assert!(!written.take(&(0..20)) && !written.take(&(50..60)));
        assert!(written.take(&(49..60)));
        assert!(!written.take(&(20..50)));
    }
}
