//! Templates and files that are too large, too deep or never end.

use libmir_models::text::Error;

use crate::support::{Folder, open, user};

#[track_caller]
fn assert_refused(template: &str, cause: &str) {
    let text = Folder::new("byte-level").with("chat_template.jinja", template).open();
    let message = text.render_chat(&user("Hello")).unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let loops = "{% for _ in range(99999) %}".repeat(3) + &"{% endfor %}".repeat(3);
    assert_refused(&loops, "limit of 1000000 steps");
    assert_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion");
}

#[test]
fn a_template_that_writes_too_much_is_stopped() {
    let flood = "{% set line = 'x' * 999999 %}{% for _ in range(99999) %}{{ line }}{% endfor %}";
    assert_refused(flood, "limit of 1000000 steps");
}

#[test]
fn a_long_message_is_within_the_limit() {
    let message = "word ".repeat(1 << 20);
    assert!(open("byte-level").render_chat(&user(&message)).unwrap().contains(message.trim()));
}

#[test]
fn deep_nesting_is_refused_before_the_stack_overflows() {
    const DEPTH: usize = 50_000;
    for link in ["(", "[", "-", " not", "+1", ".a", "|abs", " if 1", " or '}}'", "+{1:{1:1}}"] {
        assert_refused(&format!("{{{{ 1{} }}}}", link.repeat(DEPTH)), "256 operators");
    }
    assert_refused(&format!("{{% if a %}}{}", "{% elif a %}".repeat(DEPTH)), "256 `elif`");
    assert_refused(&"{% if a %}".repeat(DEPTH), "recursion");

    let folder = Folder::new("byte-level").with("tokenizer.json", "{\"model\":".repeat(DEPTH));
    assert!(folder.error().contains("recursion limit"), "{}", folder.error());
}

#[test]
fn nesting_up_to_the_limit_renders() {
    let (branches, sum, marks) = ("{% elif a %}".repeat(256), "+1".repeat(256), "-".repeat(300));
    let template = format!(
        "{{# {{{{ {marks} #}}{marks}{{% if a %}}{branches}{{% else %}}{{{{ 0{sum} }}}}\
         {{{{ '\\'{marks}' }}}}{{% endif %}}"
    );
    let text = Folder::new("byte-level").with("chat_template.jinja", template).open();
    assert_eq!(text.render_chat(&user("Hello")).unwrap(), format!("{marks}256'{marks}"));
}

#[test]
fn values_that_nest_without_end_give_an_error() {
    let in_a_loop = |body: &str| {
        format!(
            "{{% set ns = namespace(x=[1]) %}}\
             {{% for _ in range(90000) %}}{{% set ns.x = {body} %}}{{% endfor %}}{{{{ ns.x }}}}"
        )
    };
    for body in ["[ns.x]", "(ns.x,)", "{'a': ns.x}", "dict(a=ns.x)", "ns.x | batch(1)"] {
        assert_refused(&in_a_loop(body), "nested more than 128 deep");
    }
    for body in ["ns", "[ns]", "namespace(x=ns.x)", "cycler(ns.x)", "loop"] {
        assert_refused(&in_a_loop(body), "cannot be put in another value");
    }
    assert_refused(&"{% set x = [[[[[[[[[[x]]]]]]]]]] %}".repeat(100), "nested more than 128 deep");
    assert_refused(&"{% set x = namespace(x=x) %}".repeat(2), "cannot be put");
    let doubled = "{% set x = [x, x] %}".repeat(100) + "{{ x }}";
    assert_refused(&format!("{{% set x = 1 %}}{doubled}"), "268435456 items and bytes");
}

#[test]
fn lazy_lists_do_not_pile_up() {
    for body in ["ns.x[0:]", "ns.x | reverse", "ns.x + []", "ns.x * 1"] {
        let source = format!(
            "{{% set ns = namespace(x=[1]) %}}\
             {{% for _ in range(10000) %}}{{% set ns.x = {body} %}}{{% endfor %}}{{{{ ns.x }}}}"
        );
        let text = Folder::new("byte-level").with("chat_template.jinja", source).open();
        assert_eq!(text.render_chat(&user("Hello")).unwrap(), "[1]");
    }
}

#[test]
fn a_chat_past_its_own_limit_is_stopped_as_it_is_written() {
    let source = "{% for _ in range(99) %}{{ note }}{% endfor %}{{ raise_exception(end) if end }}";
    let text = Folder::new("byte-level").with("chat_template.jinja", source).open();
    let mut chat = user("Hello").with_variable("note", "<");
    chat.max_bytes = Some(99);
    assert_eq!(text.encode_chat(&chat).unwrap().len(), 99);
    chat.max_bytes = Some(98);
    assert!(matches!(text.encode_chat(&chat), Err(Error::TooLong { limit: 98 })));
    let chat = chat.with_variable("note", "x".repeat(99)).with_variable("end", "it ran to its end");
    assert!(matches!(text.encode_chat(&chat), Err(Error::TooLong { limit: 98 })));
}
