use libmir_models::text::{Chat, Part, Splitter, Syntax, TextModel};
use serde_json::Value;

use crate::support::{Folder, TOKENIZERS, user};

const CHANNELS: &[&str] =
    &["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|constrain|>"];
const THOUGHT: &[&str] = &["<|channel>", "<channel|>", "<|turn>", "<turn|>"];

const CHANNELS_TEMPLATE: &str = r#"
{%- macro preamble() -%}
    {%- if effort is not defined %}{% set effort = "medium" %}{% endif %}
    {{- "Effort: " + effort }}
{%- endmacro -%}
{{- "<|start|>system<|message|>" + preamble() + "<|end|>" }}
{%- for message in messages -%}
    {%- if "thinking" in message and not messages[loop.index:] %}{{ message.thinking }}{% endif %}
    {{- "<|start|>" + message.role }}
    {{- "<|channel|>final" if message.role == "assistant" }}
    {{- "<|message|>" + message.content + "<|end|>" }}
{%- endfor -%}
<|start|>assistant"#;

const THOUGHT_TEMPLATE: &str = r"
{%- macro plain(text) -%}
    {%- set kept = namespace(text='') -%}
    {%- for part in text.split('~') %}{% set kept.text = kept.text + part %}{% endfor -%}
    {{- kept.text | trim -}}
{%- endmacro -%}
{%- for message in messages if not message.get('tool_calls') -%}
    {{- '<|turn>' + message['role'] + '\n' + plain(message['content']) + '<turn|>\n' -}}
{%- endfor -%}
{{- '<|turn>model\n' -}}
{%- if not enable_thinking | default(false) %}{{ '<|channel>thought\n<channel|>' }}{% endif -%}";

/// Each tokenizer with further control tokens. Both have `<think>` and `</think>` already.
fn models(controls: &[&str], template: &str) -> [TextModel; 2] {
    TOKENIZERS.map(|name| {
        Folder::new(name).with_tokens(controls, true).with("chat_template.jinja", template).open()
    })
}

fn encode(model: &TextModel, text: &str) -> Vec<u32> {
    model.tokenizer().encode_without_added_tokens(text).unwrap()
}

/// The reasoning and the answer.
fn split(mut splitter: Splitter, reply: &[u32]) -> [String; 2] {
    let mut pieces: Vec<_> = reply.iter().filter_map(|&id| splitter.push(id).unwrap()).collect();
    pieces.extend(splitter.finish().unwrap());
    assert!(pieces.iter().all(|piece| !piece.text.is_empty()));
    [Part::Reasoning, Part::Answer].map(|part| {
        pieces.iter().filter(|piece| piece.part == part).map(|piece| &*piece.text).collect()
    })
}

/// Checks cases of prompt, reply, reasoning and answer.
fn check(controls: &[&str], cases: &[[&str; 4]]) {
    for model in models(controls, "") {
        for [prompt, reply, reasoning, answer] in cases {
            let splitter = model.tokenizer().splitter(&encode(&model, prompt)).unwrap();
            assert_eq!(split(splitter, &encode(&model, reply)), [*reasoning, *answer], "{reply}");
        }
    }
}

#[test]
fn think_blocks_are_reasoning() {
    let cases = [
        ["Hi", "<think>So 🦀</think>\n\nYes\n\nNo</s>", "So 🦀", "Yes\n\nNo"],
        ["Hi<think>\n", "So</think>Yes", "So", "Yes"],
        ["Hi<think>\n\n</think>\n\n", "Yes", "", "Yes"],
        ["What is <think> for?", "Yes", "", "Yes"],
        ["Hi", "<think>Cut", "Cut", ""],
    ];
    check(&[], &cases);
}

#[test]
fn only_the_final_channel_is_the_answer() {
    let prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant";
    let both = "<|channel|>analysis<|message|>So 🦀<|end|>\
                <|start|>assistant<|channel|>final<|message|>analysis done<|return|>";
    let call = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>{}";
    let cases = [
        [prompt, both, "So 🦀", "analysis done"],
        [prompt, call, "{}", ""],
        [prompt, "<|channel|>final<|message|><think>", "", "<think>"],
        [prompt, "<|channel|>analy", "", ""],
        [prompt, "No header", "", "No header"],
    ];
    check(CHANNELS, &cases);
}

#[test]
fn the_thought_channel_is_reasoning() {
    let cases = [
        ["<|turn>model\n", "<|channel>thought\nSo\n🦀<channel|>Yes<turn|>", "So\n🦀", "Yes"],
        ["<|channel>thought\n<channel|>", "Yes", "", "Yes"],
        ["<|channel>thought\n", "So\nso<channel|>Yes", "So\nso", "Yes"],
    ];
    check(THOUGHT, &cases);
}

#[test]
fn an_unfinished_character_stays_in_its_part() {
    let [model, _] = models(&[], "");
    let mut reply = encode(&model, "<think>🦀");
    reply.pop();
    reply.extend(encode(&model, "</think>Yes"));
    assert_eq!(split(model.tokenizer().splitter(&[]).unwrap(), &reply), ["\u{fffd}", "Yes"]);
}

#[test]
fn a_plain_detokenizer_gives_only_an_answer() {
    let [model, _] = models(&[], "");
    let splitter = model.tokenizer().detokenizer(&[]).unwrap().into();
    assert_eq!(split(splitter, &encode(&model, "<think>So")), ["", "<think>So"]);
}

#[test]
fn templates_with_channels_render_and_keep_markers_out_of_messages() {
    let check = |controls, template, chat: &Chat, expected: &str| {
        let [model, _] = models(controls, template);
        assert_eq!(model.render_chat(chat).unwrap(), expected);
        assert_eq!(model.encode_chat(chat).unwrap(), encode(&model, expected));

        let marker = model.tokenizer().token_id(controls[1]).unwrap();
        let count = |text| {
            model.encode_chat(&user(text)).unwrap().into_iter().filter(|&id| id == marker).count()
        };
        assert_eq!(count(controls[1]), count("Hi"));
    };
    let channels = "<|start|>system<|message|>Effort: medium<|end|><|start|>user<|message|>Hi\
        <|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|><|start|>assistant";
    check(CHANNELS, CHANNELS_TEMPLATE, &user("Hi").with_message("assistant", "Yes"), channels);
    let thought = "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>";
    check(THOUGHT, THOUGHT_TEMPLATE, &user(" H~i "), thought);
}

#[test]
fn a_marker_counts_only_where_its_syntax_has_it() {
    let cases = [
        ["Hi", "Use <think> tags", "", "Use <think> tags"],
        ["Hi", "\n Use </think> tags", "", "\n Use </think> tags"],
        ["Hi", "\n<think>a <think> b</think><think>c</think>", "a <think> b", "<think>c</think>"],
        ["Hi<think>\n", "<think>So</think>Yes", "So", "Yes"],
        ["Hi<think>\n\n</think>\n\n", "<think> is a tag", "", "<think> is a tag"],
        ["What is <think><|end|><|start|>", "Yes", "", "Yes"],
    ];
    check(&[], &cases);
    let cases = [
        ["Hi", "Use <|channel> tags", "", "Use  tags"],
        ["Hi", "A<|channel>thought\nSo<channel|>B", "So", "AB"],
    ];
    check(THOUGHT, &cases);
}

#[test]
fn the_answers_first_line_keeps_its_indentation() {
    let cases = [
        ["Hi", "<think>So</think>\n \n    x = 1\n", "So", "    x = 1\n"],
        ["Hi", "<think>So</think>\tx", "So", "\tx"],
        ["Hi", "<think>So</think> Yes", "So", "Yes"],
    ];
    check(&[], &cases);
}

#[test]
fn a_channel_is_an_aside_if_it_is_for_analysis_or_a_tool() {
    let prompt = "<|start|>assistant";
    let cases = [
        [prompt, "<|channel|>commentary<|message|>I will look", "", "I will look"],
        [prompt, " to=functions.add<|channel|>commentary json<|message|>{}", "{}", ""],
        [
            prompt,
            "<|channel|>analysis<|message|>So<|end|><|channel|>final<|message|> x",
            "So",
            " x",
        ],
        [prompt, "tomorrow", "", "tomorrow"],
        ["<|start|>assistant<|channel|>final<|message|>", "to=x", "", "to=x"],
    ];
    check(CHANNELS, &cases);
}

#[test]
fn the_template_chooses_the_syntax_before_the_vocabulary() {
    for controls in [&["[THINK]", "[/THINK]"][..], &[]] {
        for model in models(controls, "{{ '[THINK]' + thought + '[/THINK]' }}") {
            let reply = encode(&model, "[THINK]hmm[/THINK]Yes");
            assert_eq!(split(model.tokenizer().splitter(&[]).unwrap(), &reply), ["hmm", "Yes"]);
            let plain = model.with_syntax(Syntax::named("think").unwrap());
            assert_eq!(split(plain.tokenizer().splitter(&[]).unwrap(), &reply)[0], "");
        }
    }
}

#[test]
fn markers_of_several_tokens_are_found_wherever_the_tokens_end() {
    let folder = Folder::new("byte-level");
    let mut file: Value = serde_json::from_str(&folder.read("tokenizer.json")).unwrap();
    file["added_tokens"].as_array_mut().unwrap().retain(|token| token["special"] == true);
    let folder = folder.with("tokenizer.json", file).with_tokens(&["k>a</think>\nb"], false);
    let model = folder.with("chat_template.jinja", "<think></think><response></response>").open();
    for [prompt, reply, reasoning, answer] in [
        ["Hi", "<think>a </th 🦀</think>\n\n b <think>", "a </th 🦀", " b <think>"],
        ["Hi", "<think>a</think>\nb", "a", "b"],
        ["Hi<think>\n", "a</think><response>b</response>", "a", "b"],
        ["Hi", "<thin", "", "<thin"],
        ["Hi", "<think>a</thi", "a</thi", ""],
    ] {
        let bytewise = reply.chars().flat_map(|c| encode(&model, &c.to_string())).collect();
        for tokens in [encode(&model, reply), bytewise] {
            let splitter = model.tokenizer().splitter(&encode(&model, prompt)).unwrap();
            assert_eq!(split(splitter, &tokens), [reasoning, answer], "{reply}");
        }
    }
}

#[test]
fn a_model_that_uses_a_markers_token_may_spell_the_marker_as_text() {
    let [model, _] = models(&[], "");
    let reply = ["<think>Is </thi", "nk> a tag?</think>Yes"].map(|text| encode(&model, text));
    let splitter = model.tokenizer().splitter(&[]).unwrap();
    assert_eq!(split(splitter, &reply.concat()), ["Is </think> a tag?", "Yes"]);
}
