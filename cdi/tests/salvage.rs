//! Reading the request in a bundle that only runc's lenient parser accepts.

use gpushim_cdi::bundle::{View, salvage};
use proptest::prelude::*;
use proptest::sample::select;

/// Values that Go reads and serde refuses, or that have the wrong type.
const ODD_VALUES: [&str; 5] = [r#""\udcff""#, "1e999", "null", "[[1]]", r#"{"\ud800":1}"#];

#[test]
fn only_a_json_object_is_salvaged() {
    for text in ["", "[]", "{\"a\":", "text"] {
        assert!(salvage(text.as_bytes()).is_none(), "{text}");
    }
    assert!(salvage(br#"{"\udcff":1} text"#).is_some_and(|view| view.annotations.is_empty()));
}

proptest! {
    #[test]
    fn no_oddity_hides_an_annotation_or_a_variable(
        odd in select(&ODD_VALUES),
        key in select(&["x", r"\udcff", "annotations", "process", "env"]),
        fields in Just(vec![0, 1, 2, 3]).prop_shuffle(),
    ) {
        let field = |number: &i32| match number {
            0 => format!(r#""annotations":{{"{key}":{odd},"gpushim/gpus":"0"}}"#),
            1 => format!(r#""process":{{"{key}":{odd},"env":[{odd},"A=\u0062"]}}"#),
            2 => format!(r#""{key}":{odd}"#),
            _ => r#""annotations":{"a":"b"}"#.into(),
        };
        let text = format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(","));
        prop_assert!(View::parse(text.as_bytes()).is_err());
        let view = salvage(text.as_bytes()).unwrap();
        prop_assert_eq!((view.process.env.get("A"), &*view.annotations["gpushim/gpus"]), (Some("b"), "0"));
    }
}
