use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::problem::Result;

fn read(text: impl AsRef<[u8]>) -> Result<Vec<Value>> {
    Ok(File::new("a.yaml", text.as_ref())?.documents(Duplicates::Refuse)?.iter().map(Node::to_json).collect())
}

#[test]
fn any_way_of_saving_reads_the_same() {
    let clean = "a: |\n  one\n  two\nb: é\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let padded = format!("---\n# nothing\n---\n{clean}...\n---\n");
    for saved in [clean.replace('\n', "\r\n").into_bytes(), format!("\u{feff}{clean}").into(), utf16, padded.into()] {
        assert_eq!(read(&saved).unwrap(), [json!({"a": "one\ntwo\n", "b": "é"})]);
    }
    assert_eq!(
        read(b"a: 1\nb: caf\xe9\n").unwrap_err().to_string(),
        "a.yaml:2: the file is not UTF-8 text; save it as UTF-8"
    );
}

#[test]
fn a_duplicate_key_names_both_lines() {
    let problem = read("a: 1\nb: 2\na: 3\n").unwrap_err();
    assert_eq!(problem.message, "duplicate key `a`, first on line 1");
    assert_eq!(problem.location.unwrap().source.unwrap(), "a: 3");
}

#[test]
fn json_objects_may_follow_each_other() {
    assert_eq!(read("{\"a\": 1}\n{\n\t\"b\": \"\\ud83d\\ude00\"\n}").unwrap(), [json!({"a": 1}), json!({"b": "😀"})]);
}

#[test]
fn alias_bombs_and_deep_nesting_are_refused() {
    let levels = (1..12).map(|n| format!("l{n}: &l{n} [{}]\n", vec![format!("*l{}", n - 1); 9].join(", ")));
    let bomb = format!("l0: &l0 x\n{}", levels.collect::<String>());
    assert!(read(bomb).unwrap_err().message.contains("aliases expand"));
    assert!(read(format!("{}{}", "[".repeat(150), "]".repeat(150))).unwrap_err().message.contains("nested deeper"));
    let chain: String = (1..200).map(|n| format!("l{n}: &l{n} [*l{}]\n", n - 1)).collect();
    assert!(read(format!("l0: &l0 x\n{chain}")).unwrap_err().message.contains("nested deeper"));
    assert!(read("a: &a [*a]").is_err());
}

#[test]
fn an_error_in_a_secret_does_not_show_its_value() {
    for broken in
        ["  password: hunter2: x", "  password: \"hunter2", "  password: *hunter2", "\thunter2", "  a: {{ hunter2 }}"]
    {
        let problem = read(format!("kind: Secret\nstringData:\n{broken}\n")).unwrap_err();
        assert!(!format!("{problem:?}").contains("hunter2"), "{problem:?}");
    }
}

fn any_text() -> impl Strategy<Value = String> {
    prop_oneof!["[-+0-9a-fxoy._:eE~<=#\"' \t\n\\\\]{0,7}", "(yes|no|null|<<|---|a| |\n|: |- ){0,5}", any::<String>()]
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), any_text().prop_map(Value::from)];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(any_text(), inner, 0..4).prop_map(|map| map.into_iter().collect()),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_written_reads_back(value in any_value()) {
        let document = json!({"value": value});
        prop_assert_eq!(read(to_string(&document)), Ok(vec![document]));
    }
}
