//! A back end that keeps tokens and states in real blocks, and runs its queue as late as a device could.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use libmir_runtime::backend::{
    AcceptedDraft, Bias, EmbeddingSpan, Executor, Input, Limits, LogProbabilities,
    MAX_STEPS_IN_FLIGHT, NO_TOKEN, Penalties, SamplingLogits, SequenceStep, Step, StepOutput,
    TokenMask,
};
use libmir_runtime::kv::{BlockTable, CacheGroups, Retention};
use libmir_runtime::{Error, Lookup, Result, SessionOptions, Uuid};

/// Tokens below this one are sampled. A sequence that holds it has NaN logits.
pub const POISON: u32 = 12;
pub const PAGE_SIZE: usize = 4;
pub const CONTEXT: usize = 40;

const HIDDEN_SIZE: usize = 2;

/// A span whose rows all hold `picture`.
pub fn span(positions: Range<usize>, picture: u32) -> EmbeddingSpan {
    EmbeddingSpan::from_values(
        positions.clone(),
        vec![picture as f32; positions.len() * HIDDEN_SIZE],
    )
}

/// Changes the tokens from position `first` on as `spans` do. Each row depends on all of its span.
pub fn embed(tokens: &mut [u32], first: usize, spans: &[EmbeddingSpan]) {
    for span in spans {
        let picture = span.values().unwrap()[0] as u32 + 2 * u32::from(span.is_two_way());
        for position in span.positions() {
            tokens[position - first] = (picture + span.positions().len() as u32) % POISON;
        }
    }
}

/// All that a back end is told about choosing a token.
#[derive(Clone, Default)]
pub struct Choice {
    pub sampling: SamplingLogits,
    pub penalties: Option<(Penalties, usize)>,
    pub allowed: Option<TokenMask>,
    /// The [`favour`] of token 0.
    pub eighths: u8,
}

/// Makes token 0 come at least so many times in eight.
pub fn favour(eighths: u8) -> Bias {
    Bias::new(0, eighths.into())
}

impl Choice {
    /// Depends on every token, on their order, and on every setting.
    pub fn after(&self, history: &[u32]) -> u32 {
        let draw = match self.sampling {
            SamplingLogits::Sample(sampling) => sampling.draw(history.len()),
            _ => 0.0,
        };
        let mut hasher = DefaultHasher::new();
        (history, draw.to_bits(), self.penalties.map(|(_, prompt)| prompt)).hash(&mut hasher);
        let is_favoured = hasher.finish() >> 61 < self.eighths.into();
        let first = if is_favoured { 0 } else { hasher.finish() as u32 % POISON };
        let is_allowed = |&token: &u32| self.allowed.as_ref().is_none_or(|mask| mask.allows(token));
        let token = (first..POISON).chain(0..first).find(is_allowed);
        token.filter(|_| history.iter().all(|&token| token < POISON)).unwrap_or(NO_TOKEN)
    }
}

/// Guesses after `tokens`, of which `right` in four are the greedy choice.
pub fn guesses(tokens: &[u32], count: usize, right: u32) -> Vec<u32> {
    let mut history = tokens.to_vec();
    for _ in 0..count {
        let guess = Choice::default().after(&history) % POISON;
        history.push((guess + u32::from(history.len() as u32 % 4 >= right)) % POISON);
    }
    history.split_off(tokens.len())
}

struct Row {
    id: Uuid,
    /// Absent for `Input::Sampled`.
    tokens: Option<Vec<u32>>,
    drafts: Vec<u32>,
    draft_masks: Vec<TokenMask>,
    own_drafts: usize,
    first: usize,
    table: BlockTable,
    /// The blocks that it reads or writes, and those that it writes.
    used: Vec<u32>,
    written: Vec<u32>,
    choice: Choice,
    wants_figures: bool,
}

impl Row {
    fn new(sequence: &SequenceStep, limits: &Limits) -> Self {
        let (table, first) = (sequence.table, sequence.first_position());
        let mut row = Self {
            id: sequence.id,
            tokens: match sequence.input {
                Input::Tokens(tokens) => {
                    let mut tokens = tokens.to_vec();
                    embed(&mut tokens, first, sequence.spans);
                    Some(tokens)
                }
                Input::Sampled => None,
            },
            drafts: sequence.drafts.into(),
            draft_masks: sequence.draft_masks.into(),
            own_drafts: sequence.own_drafts,
            first,
            table: table.clone(),
            used: Vec::new(),
            written: Vec::new(),
            choice: Choice {
                sampling: sequence.sampling,
                penalties: sequence.penalties.map(|penalties| (penalties, sequence.prompt_length)),
                allowed: sequence.allowed.cloned(),
                eighths: (1..=8).find(|&it| sequence.biases.contains(&favour(it))).unwrap_or(0),
            },
            wants_figures: sequence.log_probabilities.is_some(),
        };
        row.move_back(0, limits);
        row
    }

    /// Moves it back over `rejected` drafts, and finds its blocks.
    fn move_back(&mut self, rejected: usize, limits: &Limits) {
        self.table.set_token_count(self.table.token_count() - rejected);
        (self.first, self.used, self.written) = (self.first - rejected, Vec::new(), Vec::new());
        let (table, first) = (&self.table, self.first);
        limits.check_table(table, first).unwrap();
        for (index, group) in limits.groups.iter().enumerate() {
            let start = group.retention.first_page(first, PAGE_SIZE);
            let end = group.retention.page_end(table.token_count(), PAGE_SIZE);
            let blocks = &limits.blocks(table, index, first)[..(end - start) * group.width];
            let closed =
                if group.retention == Retention::State { 0 } else { first / PAGE_SIZE - start };
            self.used.extend(blocks);
            self.written.extend(&blocks[closed * group.width..]);
        }
    }
}

/// What a column of a later group holds after `history`. Like a real key, it depends on all of that.
fn digest(history: &[u32], group: usize, column: usize) -> u32 {
    let mut hasher = DefaultHasher::new();
    (history, group, column).hash(&mut hasher);
    hasher.finish() as u32
}

enum Work {
    Copy(u32, u32),
    Step(Vec<Row>),
}

pub struct Toy {
    limits: Limits,
    pages: Vec<[u32; PAGE_SIZE]>,
    queue: VecDeque<Work>,
    sampled: HashMap<Uuid, u32>,
    calls: usize,
    /// How many in four of its own drafts are right.
    right: u32,
    /// What a step takes, and what each of its rows adds.
    pub costs: [Duration; 2],
    /// The number of masks that the last step awaits.
    awaited: Option<usize>,
    /// The call of `enqueue` or `read` that fails.
    pub failing_call: Option<usize>,
    /// The rows of each sequence of each step.
    pub steps: Vec<Vec<usize>>,
    /// Steps that were enqueued while another was unread.
    pub overlapped: usize,
}

impl Toy {
    pub fn new(page_count: usize, max_sequences: usize, max_rows: usize) -> Self {
        let options = SessionOptions::new()
            .with_page_size(PAGE_SIZE)
            .with_page_count(page_count)
            .with_max_sequences(max_sequences)
            .with_max_rows(max_rows)
            .with_sampled_vocabulary(POISON as usize);
        Self {
            limits: Limits::new(&options, POISON as usize + 1, HIDDEN_SIZE, CONTEXT).unwrap(),
            pages: vec![[NO_TOKEN; PAGE_SIZE]; page_count],
            queue: VecDeque::new(),
            sampled: HashMap::new(),
            calls: 0,
            right: 0,
            costs: [Duration::from_secs(1), Duration::ZERO],
            awaited: None,
            failing_call: None,
            steps: Vec::new(),
            overlapped: 0,
        }
    }

    /// Gives its layers these groups, and lets it take drafts.
    pub fn with_groups(self, groups: CacheGroups) -> Self {
        let limits = self.limits.with_groups(groups).unwrap().with_max_drafts(5);
        Self { limits, pages: vec![[NO_TOKEN; PAGE_SIZE]; limits.block_count()], ..self }
    }

    /// Gives it a drafter, which is right so many times in four.
    pub fn with_drafter(self, right: u32) -> Self {
        Self { limits: self.limits.with_max_own_drafts(4), right, ..self }
    }

    /// Gives it lookup instead.
    pub fn with_lookup(self) -> Self {
        Self { limits: self.limits.with_lookup(), ..self }
    }

    pub fn with_context(mut self, tokens: usize) -> Self {
        self.limits.max_context = tokens;
        self
    }

    pub fn with_late_masks(self, takes_them: bool) -> Self {
        Self {
            limits: if takes_them { self.limits.with_late_masks() } else { self.limits },
            ..self
        }
    }

    pub fn unread(&self) -> usize {
        self.queue.iter().filter(|work| matches!(work, Work::Step(_))).count()
    }

    /// The blocks that unread steps read or write.
    pub fn busy_pages(&self) -> HashSet<u32> {
        self.unread_rows().flat_map(|row| &row.used).copied().collect()
    }

    fn unread_rows(&self) -> impl Iterator<Item = &Row> {
        self.queue.iter().flat_map(|work| match work {
            Work::Step(rows) => rows.as_slice(),
            Work::Copy(..) => &[],
        })
    }

    fn count_call(&mut self) -> Result<()> {
        self.calls += 1;
        if self.failing_call == Some(self.calls) { Err(Error::EmptyStep) } else { Ok(()) }
    }

    /// A page is written only while no other sequence of this or an unread step has it.
    fn check_ownership(&self, rows: &[Row]) {
        for (row, page) in
            rows.iter().flat_map(|row| row.written.iter().map(move |page| (row, page)))
        {
            let mut others = self.unread_rows().chain(rows).filter(|other| other.id != row.id);
            assert!(others.all(|other| !other.used.contains(page)), "page {page}");
        }
    }

    fn slot(&mut self, row: &Row, group: usize, column: usize, position: usize) -> &mut u32 {
        let kept = self.limits.groups[group];
        let page = position / PAGE_SIZE - kept.retention.first_page(row.first, PAGE_SIZE);
        let block = self.limits.blocks(&row.table, group, row.first)[page * kept.width + column];
        &mut self.pages[block as usize][position % PAGE_SIZE]
    }

    fn columns(&self) -> Vec<(usize, Retention, usize)> {
        let groups = self.limits.groups.iter().enumerate().skip(1);
        groups
            .flat_map(|(index, it)| (0..it.width).map(move |column| (index, it.retention, column)))
            .collect()
    }

    /// Every later group must hold what a fresh run of the `history` before the row would have left.
    fn check_memory(&mut self, row: &Row, history: &[u32]) {
        for (group, retention, column) in self.columns().into_iter().filter(|_| row.first > 0) {
            let Retention::Window(window) = retention else {
                assert_eq!(*self.slot(row, group, column, 0), digest(history, group, column));
                continue;
            };
            for at in (row.first + 1).saturating_sub(window)..row.first {
                assert_eq!(
                    *self.slot(row, group, column, at),
                    digest(&history[..=at], group, column)
                );
            }
        }
    }

    /// The `rejected` drafts are written too, but stay out of states.
    fn store(&mut self, row: &Row, history: &[u32], rejected: &[u32]) {
        let all = [history, rejected].concat();
        (row.first..all.len()).for_each(|at| *self.slot(row, 0, 0, at) = all[at]);
        for (group, retention, column) in self.columns() {
            if retention == Retention::State {
                *self.slot(row, group, column, 0) = digest(history, group, column);
                continue;
            }
            for at in row.first..all.len() {
                *self.slot(row, group, column, at) = digest(&all[..=at], group, column);
            }
        }
    }

    fn guess(&self, history: &[u32], count: usize) -> Vec<u32> {
        if self.limits.looks_up {
            Lookup::fill(history, count)
        } else {
            guesses(history, count, self.right)
        }
    }

    fn run(&mut self, rows: &[Row]) -> StepOutput {
        let mut output = StepOutput::default();
        for row in rows {
            let mut history: Vec<_> = (0..row.first).map(|at| *self.slot(row, 0, 0, at)).collect();
            self.check_memory(row, &history);
            history.extend(row.tokens.clone().unwrap_or_else(|| vec![self.sampled[&row.id]]));
            let drafts = [row.drafts.clone(), self.guess(&history, row.own_drafts)].concat();
            let (mut accepted, mut choice) = (Vec::new(), row.choice.clone());
            let (token, log_probabilities) = loop {
                let token = choice.after(&history);
                let figures = || LogProbabilities::new(-(history.len() as f32), Vec::new());
                let log_probabilities = row.wants_figures.then(figures);
                if drafts.get(accepted.len()) != Some(&token) {
                    break (token, log_probabilities);
                }
                choice.allowed = row.draft_masks.get(accepted.len()).cloned().or(choice.allowed);
                accepted.push(AcceptedDraft { token, log_probabilities });
                history.push(token);
            };
            self.store(row, &history, &drafts[accepted.len()..]);
            self.move_next(row.id, drafts.len() - accepted.len());
            output.tokens.push(token);
            output.log_probabilities.push(log_probabilities);
            output.accepted.push(accepted);
        }
        self.sampled = rows.iter().map(|row| row.id).zip(output.tokens.clone()).collect();
        let count: usize = rows.iter().map(|row| row.table.token_count() - row.first).sum();
        output.duration = Some(self.costs[0] + self.costs[1] * count as u32);
        output
    }

    fn move_next(&mut self, id: Uuid, rejected: usize) {
        for work in &mut self.queue {
            if let Work::Step(rows) = work {
                rows.iter_mut()
                    .filter(|row| row.id == id)
                    .for_each(|row| row.move_back(rejected, &self.limits));
            }
        }
    }
}

impl Executor for Toy {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        self.limits.check_step(step).unwrap();
        assert!(self.unread() < MAX_STEPS_IN_FLIGHT && self.awaited.is_none());
        self.count_call()?;
        let rows: Vec<_> = step.sequences.iter().map(|it| Row::new(it, &self.limits)).collect();
        step.copies.iter().try_for_each(|copy| self.copy_page(copy.from, copy.to))?;
        self.check_ownership(&rows);
        self.overlapped += self.unread();
        self.steps.push(step.sequences.iter().map(SequenceStep::rows).collect());
        self.queue.push_back(Work::Step(rows));
        self.awaited = step.late_masks();
        Ok(())
    }

    fn give_masks(&mut self, masks: &[&TokenMask]) -> Result<()> {
        self.limits.check_late_masks(masks, self.awaited.take()).unwrap();
        let Some(Work::Step(rows)) = self.queue.back_mut() else { panic!("no step is last") };
        let stale = rows.iter_mut().filter_map(|row| row.choice.allowed.as_mut());
        stale.zip(masks).for_each(|(stale, mask)| stale.clone_from(mask));
        Ok(())
    }

    /// It looks at its blocks as they are, before any step in flight.
    fn draft(&mut self, sequences: &[SequenceStep]) -> Result<Vec<Vec<u32>>> {
        self.limits.check_step(&Step::new(sequences)).unwrap();
        let rows: Vec<_> = sequences.iter().map(|it| Row::new(it, &self.limits)).collect();
        self.check_ownership(&rows);
        let draft = |row: &Row| {
            let mut history: Vec<_> = (0..row.first).map(|at| *self.slot(row, 0, 0, at)).collect();
            history.extend(row.tokens.as_ref().unwrap());
            self.guess(&history, row.own_drafts)
        };
        Ok(rows.iter().map(draft).collect())
    }

    fn read(&mut self) -> Result<StepOutput> {
        loop {
            match self.queue.pop_front().expect("a step is in flight") {
                Work::Copy(from, to) => self.pages[to as usize] = self.pages[from as usize],
                Work::Step(_) if self.queue.is_empty() && self.awaited.take().is_some() => {
                    return Err(Error::MasksAwaited);
                }
                Work::Step(rows) => {
                    self.count_call()?;
                    return Ok(self.run(&rows));
                }
            }
        }
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        assert!(!self.busy_pages().contains(&to));
        self.queue.push_back(Work::Copy(from, to));
        Ok(())
    }
}
