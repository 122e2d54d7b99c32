use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::allocator::{Cached, Label, PageAllocator};
use super::table::BlockTable;
use crate::error::Result;

/// Something other than tokens that a sequence's keys and values depend on from some position on.
///
/// Two sequences share a page only if they have the same extras, in the same order, up to its end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Extra {
    /// The first token that it affects.
    pub position: usize,
    /// The tokens from there on that must run together. No hit ends among them. Default: 0.
    pub length: usize,
    /// What kind of thing it is, so that equal bytes of two kinds never match.
    pub tag: &'static str,
    /// Its bytes, or a cryptographic digest of them.
    pub content: Arc<[u8]>,
}

impl Extra {
    /// An extra of the kind `tag`, such as `"image"` or `"tenant"`.
    pub fn new(position: usize, tag: &'static str, content: impl Into<Arc<[u8]>>) -> Self {
        Self { position, length: 0, tag, content: content.into() }
    }

    /// Sets [`length`](Self::length).
    #[must_use]
    pub fn with_length(self, length: usize) -> Self {
        Self { length, ..self }
    }

    /// Whether it would be split by a cut after the first `tokens`.
    pub(crate) fn straddles(&self, tokens: usize) -> bool {
        self.position < tokens && tokens - self.position < self.length
    }
}

/// How far a [`PrefixCache`] knows one sequence. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixCursor {
    token_count: usize,
    /// That of the last known page.
    label: Option<Label>,
}

impl PrefixCursor {
    /// The tokens that were found or inserted so far: a whole number of pages.
    pub fn token_count(&self) -> usize {
        self.token_count
    }

    pub(super) fn after(last: Cached, token_count: usize) -> Self {
        Self { token_count, label: Some(last.label) }
    }
}

/// All that decides a page's content. The parent's label stands for every page before it.
#[derive(Debug, PartialEq, Hash)]
struct Key<'a> {
    parent: Option<Label>,
    tokens: &'a [u32],
    extras: &'a [Extra],
}

#[derive(Clone, Debug, Default)]
struct Entry {
    hash: u64,
    /// The entry is stale once the allocator has another label for the page.
    label: Option<Label>,
    parent: Option<Label>,
    tokens: Vec<u32>,
    extras: Vec<Extra>,
}

impl Entry {
    fn key(&self) -> Key<'_> {
        Key { parent: self.parent, tokens: &self.tokens, extras: &self.extras }
    }
}

/// Finds the full pages that hold the start of a sequence.
///
/// A hash only narrows the search: a hit has the same tokens, the same [`Extra`]s and the same
/// pages before it. The cache holds no references. Its [`PageAllocator`] evicts a page by
/// handing it out again.
#[derive(Clone, Debug, Default)]
pub struct PrefixCache<S = DefaultHashBuilder> {
    hasher: S,
    /// By page number.
    entries: Vec<Entry>,
    index: HashTable<u32>,
}

impl PrefixCache {
    /// An empty cache with a randomly seeded hash.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<S: BuildHasher> PrefixCache<S> {
    /// An empty cache with the given hash.
    pub fn with_hasher(hasher: S) -> Self {
        Self { hasher, entries: Vec::new(), index: HashTable::new() }
    }

    /// A table of the longest cached start of `tokens`, with a reference to each of its pages.
    ///
    /// Leave out the last token of a prompt: it has to run, to give logits.
    pub fn find(
        &self,
        pages: &mut PageAllocator,
        tokens: &[u32],
        extras: &[Extra],
    ) -> (BlockTable, PrefixCursor) {
        let found = self.longest(pages, tokens, extras);
        let token_count = found.len() * pages.page_size();
        found.iter().for_each(|cached| pages.share(cached.page));
        let cursor = PrefixCursor { token_count, label: found.last().map(|last| last.label) };
        (BlockTable::from_pages(found.iter().map(|it| it.page).collect(), token_count), cursor)
    }

    /// Lists the pages of `table` that `tokens` fill, from the cursor on, and moves the cursor.
    ///
    /// Pass only tokens whose step has been read and gave valid logits. Where an equal page is
    /// already listed, that one stays.
    pub fn insert(
        &mut self,
        pages: &mut PageAllocator,
        cursor: &mut PrefixCursor,
        table: &BlockTable,
        tokens: &[u32],
        extras: &[Extra],
    ) -> Result<()> {
        let size = pages.page_size();
        let filled = &table.pages()[..table.pages().len().min(tokens.len() / size)];
        for &page in filled.iter().skip(cursor.token_count / size) {
            self.insert_next(pages, cursor, page, tokens, extras)?;
        }
        Ok(())
    }

    /// The pages of the longest cached start of `tokens` that splits no extra.
    pub(super) fn longest(
        &self,
        pages: &PageAllocator,
        tokens: &[u32],
        extras: &[Extra],
    ) -> Vec<Cached> {
        let (size, mut found) = (pages.page_size(), Vec::<Cached>::new());
        for tokens in tokens.chunks_exact(size) {
            let extras = extras_within(extras, found.len() * size, size);
            let key = Key { parent: found.last().map(|last| last.label), tokens, extras: &extras };
            let Some(page) = self.lookup(pages, &key) else { break };
            found.push(page);
        }
        while extras.iter().any(|extra| extra.straddles(found.len() * size)) {
            found.pop();
        }
        found
    }

    /// Lists `page` as the one at the cursor, and returns it, or the equal one that stays.
    pub(super) fn insert_next(
        &mut self,
        pages: &mut PageAllocator,
        cursor: &mut PrefixCursor,
        page: u32,
        tokens: &[u32],
        extras: &[Extra],
    ) -> Result<Cached> {
        let (start, size) = (cursor.token_count, pages.page_size());
        let extras = extras_within(extras, start, size);
        let key = Key { parent: cursor.label, tokens: &tokens[start..][..size], extras: &extras };
        let listed = match self.lookup(pages, &key) {
            Some(equal) => equal,
            None => self.list(pages, page, &key)?,
        };
        *cursor = PrefixCursor::after(listed, start + size);
        Ok(listed)
    }

    fn lookup(&self, pages: &PageAllocator, key: &Key) -> Option<Cached> {
        let cached = |page: u32| Some(Cached { page, label: self.entries[page as usize].label? });
        let matches = |&page: &u32| {
            cached(page).is_some_and(|it| pages.holds(it))
                && self.entries[page as usize].key() == *key
        };
        cached(*self.index.find(self.hasher.hash_one(key), matches)?)
    }

    /// Replaces the page's entry, so that the cache never outgrows the pool.
    fn list(&mut self, pages: &mut PageAllocator, page: u32, key: &Key) -> Result<Cached> {
        let cached = pages.cache(page)?;
        let Self { hasher, entries, index } = self;
        entries.resize_with(entries.len().max(page as usize + 1), Entry::default);
        let entry = &mut entries[page as usize];
        if let Ok(stale) = index.find_entry(entry.hash, |&listed| listed == page) {
            stale.remove();
        }
        let hash = hasher.hash_one(key);
        (entry.hash, entry.label, entry.parent) = (hash, Some(cached.label), key.parent);
        key.tokens.clone_into(&mut entry.tokens);
        key.extras.clone_into(&mut entry.extras);
        index.insert_unique(hash, page, |&page| entries[page as usize].hash);
        Ok(cached)
    }
}

fn extras_within(extras: &[Extra], start: usize, length: usize) -> Vec<Extra> {
    let positions = start..start + length;
    extras.iter().filter(|extra| positions.contains(&extra.position)).cloned().collect()
}
