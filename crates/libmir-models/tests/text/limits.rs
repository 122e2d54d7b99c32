//! Templates and files that are too large, too deep or never end.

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
