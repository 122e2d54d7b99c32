//! A choice of rows, in any order.

use std::{fmt, ops::Range};

/// Some indices of a whole. They count from 0 in the order in which they were collected.
#[derive(Clone, Debug, Default)]
pub(crate) struct Runs {
    /// Each run, after the number of indices before it.
    runs: Vec<(usize, Range<usize>)>,
    len: usize,
}

impl Runs {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The runs of the whole that some of its own indices stand for.
    pub(crate) fn locate(&self, own: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first = self.runs.partition_point(|(before, run)| before + run.len() <= own.start);
        let touched = self.runs[first..].iter().take_while(move |(before, _)| *before < own.end);
        touched.map(move |(before, run)| {
            let end = run.end.min(run.start + own.end - before);
            run.start + own.start.saturating_sub(*before)..end
        })
    }

    /// Those of its own indices that `chosen` names.
    pub(crate) fn select(&self, chosen: &Self) -> Self {
        chosen.locate(0..chosen.len).flat_map(|run| self.locate(run)).collect()
    }
}

impl From<Range<usize>> for Runs {
    fn from(run: Range<usize>) -> Self {
        Self::from_iter([run])
    }
}

impl FromIterator<Range<usize>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(runs: I) -> Self {
        let mut all = Self::default();
        for run in runs {
            let len = run.len();
            match all.runs.last_mut() {
                Some((_, last)) if last.end == run.start => last.end = run.end,
                _ => all.runs.push((all.len, run)),
            }
            all.len += len;
        }
        all
    }
}

/// Its first few runs, as Python writes slices.
impl fmt::Display for Runs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.runs.iter().take(4).map(|(_, run)| format!("{}:{}", run.start, run.end));
        formatter.pad(&runs.collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::Runs;

    #[test]
    fn a_choice_of_a_choice_names_the_whole() {
        let runs = Runs::from_iter([10..12, 12..14, 0..3, 20..22]);
        assert_eq!((runs.len(), runs.to_string()), (9, "10:14 0:3 20:22".into()));
        assert_eq!(
            runs.select(&Runs::from_iter([3..8, 0..1])).to_string(),
            "13:14 0:3 20:21 10:11"
        );
    }
}
