use libmir_models::text::Tokenizer;

use crate::support::{END, TOKENIZERS, open};

const TEXT: &str = "the fox 🦀🦀 é日本 → there is  here";

/// The text of each token, and then what was held back.
fn stream(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32]) -> Vec<String> {
    let mut detokenizer = tokenizer.detokenizer(prompt).unwrap();
    let mut pieces: Vec<_> = tokens.iter().map(|&token| detokenizer.push(token).unwrap()).collect();
    pieces.push(detokenizer.finish().unwrap());
    pieces
}

fn tokenizers() -> [Tokenizer; 2] {
    TOKENIZERS.map(|name| open(name).tokenizer().clone())
}

/// The four byte tokens of an emoji.
fn crab(tokenizer: &Tokenizer) -> [u32; 4] {
    *tokenizer.encode("🦀").unwrap().last_chunk().unwrap()
}

#[test]
fn a_character_appears_with_its_last_byte() {
    for tokenizer in tokenizers() {
        assert_eq!(stream(&tokenizer, &[], &crab(&tokenizer)), ["", "", "", "🦀", ""]);
    }
}

#[test]
fn wherever_the_prompt_ends_the_stream_is_the_rest_of_the_text() {
    for tokenizer in tokenizers() {
        let ids = tokenizer.encode(TEXT).unwrap();
        for cut in 0..=ids.len() {
            let (prompt, answer) = ids.split_at(cut);
            let complete = (0..=cut).rev().map(|end| tokenizer.decode(&ids[..end]).unwrap());
            let shown = complete
                .map(|text| text.replace('\u{fffd}', ""))
                .filter(|text| TEXT.starts_with(text))
                .max_by_key(String::len)
                .unwrap();
            let rest = stream(&tokenizer, prompt, answer).concat();
            assert_eq!(rest, TEXT[shown.len()..], "cut at {cut}");
        }
    }
}

#[test]
fn a_prompts_own_replacement_character_is_not_echoed() {
    for tokenizer in tokenizers() {
        let prompt = tokenizer.encode("the \u{fffd}").unwrap();
        assert_eq!(stream(&tokenizer, &prompt, &crab(&tokenizer)).concat(), "🦀");
    }
}

#[test]
fn an_answer_that_ends_inside_a_character_ends_with_a_replacement() {
    for tokenizer in tokenizers() {
        let mut ids = tokenizer.encode("the").unwrap();
        ids.push(crab(&tokenizer)[0]);
        let pieces = stream(&tokenizer, &[], &ids);
        assert_eq!(pieces.concat(), "the\u{fffd}");
        assert_eq!(pieces.last().unwrap(), "\u{fffd}");
    }
}

#[test]
fn an_invalid_byte_spoils_neither_the_text_before_it_nor_after() {
    for tokenizer in tokenizers() {
        let crab = crab(&tokenizer);
        let letter = tokenizer.token_id("a").unwrap();
        let ids = [&crab[..], &[crab[2], letter], &crab[..], &[letter]].concat();
        assert_eq!(stream(&tokenizer, &[], &ids).concat(), "🦀\u{fffd}a🦀a");
    }
}

#[test]
fn control_tokens_and_unknown_ids_give_no_text_and_lose_no_space() {
    for tokenizer in tokenizers() {
        let ids = tokenizer.encode("a fox is here").unwrap();
        let ids: Vec<_> = ids.into_iter().flat_map(|id| [id, END, u32::MAX]).collect();
        assert_eq!(stream(&tokenizer, &[], &ids).concat(), "a fox is here");
    }
}

#[test]
fn any_two_tokens_stream_as_they_decode() {
    for tokenizer in tokenizers() {
        let ids = (0..tokenizer.vocabulary() as u32).step_by(7);
        for pair in ids.clone().flat_map(|first| ids.clone().map(move |second| [first, second])) {
            let whole = tokenizer.decode(&pair).unwrap();
            let streamed = stream(&tokenizer, &[], &pair).concat();
            assert!(streamed == whole || whole == "\u{fffd}\u{fffd}", "{pair:?}");
        }
    }
}

#[test]
fn a_long_run_of_invalid_bytes_is_not_held_back() {
    for tokenizer in tokenizers() {
        let crab = crab(&tokenizer);
        for length in 40..60 {
            let (invalid, letter) = (vec![crab[2]; length], tokenizer.token_id("a").unwrap());
            let pieces = stream(&tokenizer, &[], &[&invalid[..], &[letter], &crab].concat());
            assert!(pieces[..length].concat().chars().count() > length - 16);
            assert_eq!(pieces.concat(), "\u{fffd}".repeat(length) + "a🦀");
        }
    }
}

#[test]
fn the_bytes_of_tokens_join_to_their_text() {
    for tokenizer in tokenizers() {
        let ids = tokenizer.encode_without_added_tokens(TEXT).unwrap();
        let bytes = ids.iter().flat_map(|&id| tokenizer.token_bytes(id).unwrap()).collect();
        assert_eq!(String::from_utf8(bytes).unwrap().trim_start(), TEXT);
        assert_eq!(tokenizer.token_bytes(END).unwrap(), b"<|end|>");
        assert_eq!(tokenizer.token_bytes(u32::MAX).unwrap(), b"");
    }
}
