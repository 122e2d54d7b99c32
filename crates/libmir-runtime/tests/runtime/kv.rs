use std::collections::HashSet;

use libmir_runtime::Error;
use libmir_runtime::kv::{BlockTable, KvElement, KvStorageSpec, PageAllocator};
use proptest::prelude::*;

#[test]
fn storage_counts_keys_and_values() {
    let spec = KvStorageSpec::new(16, 10, KvElement::Bf16, 8, 128, 64).unwrap();
    assert_eq!(spec.bytes(), 16 * 10 * 8 * (128 + 64) * 2);
}

#[test]
fn storage_refuses_what_kernels_cannot_address() {
    let new = |size, count, heads| KvStorageSpec::new(size, count, KvElement::Bf16, heads, 64, 64);
    for (size, count, heads) in [(0, 1, 1), (12, 1, 1), (512, 1, 1), (16, 0, 1), (16, 1 << 32, 1)] {
        assert!(matches!(new(size, count, heads), Err(Error::InvalidSetting { .. })));
    }
    assert_eq!(new(16, 1, 0).unwrap_err().to_string(), "kv_heads is 0, but must be at least 1");
    assert!(matches!(new(256, 1 << 31, 1 << 40), Err(Error::StorageTooLarge { .. })));
}

#[test]
fn a_page_is_freed_once() {
    let mut pages = PageAllocator::new(16, 2).unwrap();
    let page = pages.allocate().unwrap();
    pages.free(page).unwrap();
    assert_eq!(pages.free(page), Err(Error::PageNotAllocated { page }));
    assert_eq!(pages.free(2), Err(Error::PageNotAllocated { page: 2 }));
    assert_eq!(pages.free_pages(), 2);
}

proptest! {
    #[test]
    fn a_table_passes_when_every_token_has_a_page_of_the_pool(
        pages in prop::collection::vec(0..10u32, 0..6),
        tokens in 0..30usize,
    ) {
        let sound = tokens <= pages.len() * 4 && pages.iter().all(|&page| page < 9);
        prop_assert_eq!(BlockTable::from_pages(pages, tokens).check(4, 9).is_ok(), sound);
    }

    #[test]
    fn no_page_is_lost_or_shared(
        page_size in prop::sample::select(vec![1, 4, 16]),
        changes in prop::collection::vec((0..3usize, any::<bool>(), 0..40usize), 0..60),
    ) {
        const PAGES: usize = 24;
        let mut pages = PageAllocator::new(page_size, PAGES)?;
        let mut tables = vec![BlockTable::new(); 3];
        for (index, grows, tokens) in changes {
            let (before, free) = (tables[index].clone(), pages.free_pages());
            let table = &mut tables[index];
            if !grows {
                pages.truncate(table, tokens)?;
                prop_assert_eq!(table.token_count(), before.token_count().min(tokens));
                prop_assert!(before.pages().starts_with(table.pages()));
            } else if pages.grow(table, tokens).is_ok() {
                prop_assert_eq!(table.token_count(), before.token_count() + tokens);
                prop_assert!(table.pages().starts_with(before.pages()));
            } else {
                prop_assert!(before.token_count() + tokens > (before.pages().len() + free) * page_size);
                prop_assert_eq!(&*table, &before);
            }
            prop_assert_eq!(table.pages().len(), table.token_count().div_ceil(page_size));

            let held: Vec<_> = tables.iter().flat_map(BlockTable::pages).collect();
            prop_assert_eq!(held.iter().collect::<HashSet<_>>().len(), held.len());
            prop_assert_eq!(held.len() + pages.free_pages(), PAGES);
        }
    }
}
