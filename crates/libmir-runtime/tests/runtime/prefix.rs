use std::hash::{BuildHasherDefault, Hasher};

use libmir_runtime::Error;
use libmir_runtime::kv::{BlockTable, Extra, PageAllocator, PageCopy, PrefixCache};

#[derive(Default)]
struct Constant;

impl Hasher for Constant {
    fn finish(&self) -> u64 {
        0
    }

    fn write(&mut self, _: &[u8]) {}
}

/// Pages of two tokens, and a cache in which every hash collides.
struct Pool {
    pages: PageAllocator,
    cache: PrefixCache<BuildHasherDefault<Constant>>,
}

fn pool(page_count: usize) -> Pool {
    let cache = PrefixCache::with_hasher(BuildHasherDefault::new());
    Pool { pages: PageAllocator::new(2, page_count).unwrap(), cache }
}

impl Pool {
    /// Runs a sequence to its end, and returns the tokens that it found.
    fn serve(&mut self, tokens: &[u32], extras: &[Extra]) -> usize {
        let (mut table, mut cursor) = self.cache.find(&mut self.pages, tokens, extras);
        let found = table.token_count();
        self.pages.grow(&mut table, tokens.len() - found).unwrap();
        self.cache.insert(&mut self.pages, &mut cursor, &table, tokens, extras).unwrap();
        self.pages.release(&mut table).unwrap();
        found
    }
}

#[test]
fn a_hit_verifies_tokens_parent_and_extras() {
    let mut pool = pool(32);
    assert_eq!(pool.serve(&[1, 2, 3, 4], &[]), 0);
    assert_eq!(pool.serve(&[1, 2, 3, 5], &[]), 2);
    assert_eq!(pool.serve(&[3, 4], &[]), 0);
    assert_eq!(pool.serve(&[3, 4, 3, 5], &[]), 2);
    for (position, tag, byte) in
        [(2, "image", 7), (3, "image", 7), (2, "audio", 7), (2, "image", 8)]
    {
        let extras = [Extra::new(position, tag, [byte])];
        assert_eq!([(); 2].map(|()| pool.serve(&[1, 2, 3, 4], &extras)), [2, 4]);
    }
    assert_eq!(pool.serve(&[1, 2, 3, 4], &[]), 4);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut pool = pool(5);
    pool.serve(&[1; 4], &[]);
    pool.serve(&[2; 4], &[]);
    pool.serve(&[1; 4], &[]);
    assert_eq!((pool.pages.free_pages(), pool.pages.cached_pages()), (5, 4));
    pool.serve(&[3; 4], &[]);
    assert_eq!([pool.serve(&[1; 4], &[]), pool.serve(&[2; 4], &[])], [4, 2]);
}

#[test]
fn a_page_that_was_evicted_leads_to_none_of_its_children() {
    let mut pool = pool(2);
    pool.serve(&[1, 2, 3, 4], &[]);
    let (table, _) = pool.cache.find(&mut pool.pages, &[1, 2, 3, 4], &[]);
    pool.pages.free(table.pages()[0]).unwrap();
    pool.serve(&[5, 6], &[]);
    pool.pages.free(table.pages()[1]).unwrap();
    assert_eq!(pool.serve(&[5, 6, 3, 4], &[]), 2);
}

#[test]
fn a_fork_shares_full_pages_and_copies_a_partial_one() {
    let (mut pages, mut source) = (pool(4).pages, BlockTable::new());
    pages.grow(&mut source, 5).unwrap();
    let (mut fork, copy) = pages.fork(&source, 3).unwrap();
    assert_eq!((fork.pages(), copy), ([0, 3].as_slice(), Some(PageCopy { from: 1, to: 3 })));
    assert_eq!(pages.fork(&source, 5), Err(Error::OutOfPages { needed: 1, free: 0 }));
    assert!(matches!(pages.fork(&source, 6), Err(Error::InvalidSetting { .. })));
    assert_eq!([0, 1, 2, 3].map(|page| pages.references(page)), [2, 1, 1, 1]);

    pages.truncate(&mut fork, 1).unwrap();
    assert_eq!(pages.grow(&mut fork, 1), Err(Error::PageShared { page: 0 }));
    pages.release(&mut source).unwrap();
    assert_eq!(pages.grow(&mut fork, 1), Ok(()));
    assert_eq!(pages.free_pages(), 3);
}
