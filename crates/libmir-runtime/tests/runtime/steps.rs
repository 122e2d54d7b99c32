use libmir_runtime::backend::{Input, Limits, SamplingLogits, SequenceStep, Step, TokenMask};
use libmir_runtime::kv::BlockTable;
use libmir_runtime::{Error, Result, SessionOptions, Uuid};

fn options() -> SessionOptions {
    SessionOptions::new().with_page_size(4).with_capacity(2, 12).with_max_rows(5)
}

fn check(sequences: &[SequenceStep]) -> Result<()> {
    Limits::new(&options(), 100, 8, 1000)?.check_step(&Step::new(sequences))
}

fn sequence<'a>(tokens: &'a [u32], table: &'a BlockTable) -> SequenceStep<'a> {
    SequenceStep::new(Uuid::new_v4(), Input::Tokens(tokens), table, SamplingLogits::None)
}

#[test]
fn limits_are_narrowed_by_the_model() {
    let limits = Limits::new(&options().with_sampled_vocabulary(200), 100, 8, 10).unwrap();
    assert_eq!((limits.max_context, limits.sampled_vocabulary, limits.page_count), (10, 100, 6));
    let limits = Limits::new(&options().with_sampled_vocabulary(90), 100, 8, 1000).unwrap();
    assert_eq!((limits.max_context, limits.sampled_vocabulary), (12, 90));
}

#[test]
fn a_pool_keeps_its_capacity_at_any_page_size_unless_its_pages_are_counted() {
    let tokens = |options: SessionOptions| options.page_size * options.page_count;
    let new = SessionOptions::new();
    assert_eq!(tokens(new.with_capacity(1, 128).with_page_size(4)), 128);
    assert_eq!(
        new.with_capacity(3, 9).with_page_size(4),
        new.with_page_size(4).with_capacity(3, 9)
    );
    assert_eq!(tokens(new.with_page_size(2).with_page_size(64)), 4096);
    assert_eq!(new.with_page_count(256).with_page_size(4).page_count, 256);
}

#[test]
fn two_rows_may_share_a_page_but_no_slot() {
    let [three, four] = [3, 4].map(|tokens| BlockTable::from_pages(vec![2], tokens));
    assert_eq!(check(&[sequence(&[1], &four), sequence(&[1, 2], &three)]), Ok(()));
    let twice = Err(Error::SlotWrittenTwice { page: 2 });
    assert_eq!(check(&[sequence(&[1, 2], &four), sequence(&[1], &three)]), twice);
    assert_eq!(check(&[sequence(&[1; 5], &BlockTable::from_pages(vec![2, 2], 5))]), twice);
}

#[test]
fn an_option_of_zero_is_refused_by_name() {
    for (options, name) in [
        (options().with_page_size(0), "page_size"),
        (options().with_page_count(0), "page_count"),
        (options().with_max_sequences(0), "max_sequences"),
        (options().with_max_rows(0), "max_rows"),
        (options().with_max_context(0), "max_context"),
        (options().with_sampled_vocabulary(0), "sampled_vocabulary"),
    ] {
        assert!(options.check().unwrap_err().to_string().starts_with(name));
    }
}

#[test]
fn a_step_at_every_limit_passes() {
    let table = BlockTable::from_pages(vec![5, 0, 1], 12);
    let top = SamplingLogits::TopK { k: 256 };
    let other = BlockTable::from_pages(vec![5, 0, 2], 12);
    let decode = SequenceStep::new(Uuid::new_v4(), Input::Sampled, &other, top);
    assert_eq!(check(&[sequence(&[0, 99, 1, 2], &table), decode]), Ok(()));
    assert_eq!(decode.first_position(), 11);
}

#[test]
fn a_bad_sequence_is_refused_with_its_numbers() {
    let cases: [(&[u32], &[u32], usize, Error); 6] = [
        (&[], &[0], 1, Error::EmptyInput),
        (&[1, 100], &[0], 2, Error::TokenOutOfRange { token: 100, vocabulary: 100 }),
        (&[1], &[0, 1, 2, 3], 13, Error::ContextExceeded { tokens: 13, max_context: 12 }),
        (&[1, 2], &[0], 1, Error::TokensNotCounted { tokens: 1, rows: 2 }),
        (&[1], &[0], 5, Error::TableTooShort { tokens: 5, needed: 2, pages: 1 }),
        (&[1], &[0, 6], 5, Error::PageOutOfRange { page: 6, page_count: 6 }),
    ];
    for (tokens, pages, count, error) in cases {
        let table = BlockTable::from_pages(pages.to_vec(), count);
        assert_eq!(check(&[sequence(tokens, &table)]), Err(error));
    }
}

#[test]
fn a_bad_batch_is_refused_with_its_numbers() {
    let table = BlockTable::from_pages(vec![0], 4);
    let [a, b, c] = [(); 3].map(|()| sequence(&[1, 2, 3], &table));
    assert_eq!(check(&[]), Err(Error::EmptyStep));
    assert_eq!(check(&[a, a]), Err(Error::DuplicateSequence { id: a.id }));
    assert_eq!(check(&[a, b]), Err(Error::TooManyRows { rows: 6, max_rows: 5 }));
    assert_eq!(check(&[a, b, c]), Err(Error::TooManySequences { sequences: 3, max_sequences: 2 }));
    for k in [0, 257] {
        let top = SequenceStep::new(a.id, a.input, &table, SamplingLogits::TopK { k });
        assert!(matches!(check(&[top]), Err(Error::InvalidSetting { name: "k", .. })));
    }
}

#[test]
fn a_mask_and_a_count_of_log_probabilities_are_checked() {
    let table = BlockTable::from_pages(vec![0], 1);
    let (plain, fitting, short) = (sequence(&[1], &table), TokenMask::all(100), TokenMask::all(99));
    assert_eq!(check(&[plain.with_allowed(&fitting).with_log_probabilities(256)]), Ok(()));
    let error = Error::MaskVocabulary { covered: 99, vocabulary: 100 };
    assert_eq!(check(&[plain.with_allowed(&short)]), Err(error));
    assert!(check(&[plain.with_log_probabilities(257)]).is_err());
}

#[test]
fn a_mask_has_no_bit_past_its_vocabulary() {
    let mut mask = TokenMask::all(34);
    mask.forbid(1);
    mask.allow(34);
    assert_eq!(mask.words(), [!2, 3]);
    assert_eq!([0, 1, 33, 34].map(|token| mask.allows(token)), [true, false, true, false]);
    assert_eq!(TokenMask::from_words(vec![!2, !0], 34), Ok(mask));
    assert_eq!(TokenMask::all(32).words(), [!0]);
    let error = Error::MaskLength { words: 1, expected: 2, vocabulary: 33 };
    assert_eq!(TokenMask::from_words(vec![0], 33), Err(error));
}
