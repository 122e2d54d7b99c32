use mircuda_ops::PageCopier;

use crate::support::{assert_refused, gpus};

const PAGES: usize = 5;

#[test]
#[ignore = "needs a GPU"]
fn one_page_of_every_pool_is_copied_and_no_other() {
    // More pools than one launch takes, with pages from one word to many for each thread.
    let sizes = (1..=130).chain([9001]);
    let before: Vec<Vec<u32>> = sizes.map(|words| (0..words * PAGES as u32).collect()).collect();
    for gpu in gpus() {
        let copy = PageCopier::compile(&gpu.compiler).unwrap();
        let mut pools: Vec<_> = before.iter().map(|pool| gpu.upload(pool)).collect();
        let mut run = |pages, from, to| copy.execute(&gpu.stream, &mut pools, pages, from, to);
        assert_refused(run(PAGES, 0, 5), "the page is 5");
        assert_refused(run(4, 0, 1), "`pools` has 5 elements");
        run(PAGES, 2, 2).unwrap();
        run(PAGES, 4, 1).unwrap();
        for (pool, before) in pools.iter().zip(&before) {
            let (mut expected, words) = (before.clone(), before.len() / PAGES);
            expected.copy_within(4 * words.., words);
            assert_eq!(gpu.stream.read(pool).unwrap(), expected);
        }
    }
}
