//! YAML, criteria and encrypted files.

use serde_json::{Value, json};

use super::Target;
use towpath_config::{Criterion, SourceFile};
use towpath_core::yaml::{self, Duplicates, Editor, File, Node, Step};
use towpath_git::Blob;
use towpath_render::EncryptedFile;

pub const YAML_WORDS: &[&str] = &[
    "&a ",
    "*a",
    "<<: ",
    "? ",
    "- ",
    ": ",
    "[",
    "]",
    "{",
    "}",
    "[]",
    "{}",
    "|",
    ">-",
    "|+2",
    "'",
    "# ",
    "\n---\n",
    "\n...\n",
    "\n  ",
    "!!binary ",
    "!!int ",
    "!!str ",
    "%YAML 1.1\n",
    "~",
    "null",
    "yes",
    "1.10",
    "0x1F",
    ".inf",
    "\"\"",
    "a",
];
const FILES: [&str; 5] = [
    "# top\na: &a\n  b: [1, two, {c: 0644}] # end\n  text: |\n    one\n    two\nd:\n  <<: *a\n  e: 'it''s'\nlist:\n- x\n- y: \"\\u00e9\"\n",
    "---\napiVersion: v1\nkind: Secret\nstringData:\n  a: >-\n    folded\n\n    text\n---\n? a\n: !!binary aGk=\n",
    "{\"a\": {\"b\": [1.5e3, null, true]}, \"list\": []}\n{\"d\": \"\\ud83d\\udea2\"}",
    "a: &a [x, x]\nb: &b [*a, *a]\nc: &c [*b, *b]\nlist: [*c, *c]\n",
    "a:\n  b:\n    - 1\n    -\n      - 2\nlist:\n  - name: x\n    tag: 1.10\n\n  # last\n",
];

fn read(bytes: &[u8]) -> Option<Vec<Value>> {
    let documents = File::new("values.yaml", bytes).and_then(|file| file.documents(Duplicates::LastWins));
    documents
        .inspect_err(|problem| assert!(problem.location.is_some()))
        .ok()
        .map(|all| all.iter().map(Node::to_json).collect())
}

#[track_caller]
pub fn assert_round_trip(value: &Value) {
    let text = yaml::to_string(value);
    assert_eq!(read(text.as_bytes()).as_deref(), Some(std::slice::from_ref(value)), "written as {text:.400?}");
}

pub fn scalars() -> Target {
    let seeds =
        ["0644", "0x1F", "0b101", "-1_000", "1e3", ".5", "12e03456", "yes", "2020-01-01", "1:30", "a b\nc\n", "<<"];
    let words = &["0x", "0o", "_", "+", "-", ".", "e", "E", ":", "#", "~", ".inf", ".nan", "on", "---", "'", "|", "9"];
    Target::of_text(&seeds, words, |text| {
        assert_round_trip(&json!({text: [text], "a": text}));
        read(format!("a: {text}").as_bytes()).iter().flatten().for_each(assert_round_trip);
    })
}

pub fn yaml_files() -> Target {
    Target::new(&FILES, YAML_WORDS, |bytes| read(bytes).iter().flatten().for_each(assert_round_trip))
}

/// An edit is refused, or its bytes read as it meant.
pub fn yaml_edits() -> Target {
    Target::new(&FILES, YAML_WORDS, |bytes| {
        let Ok(mut editor) = Editor::new("values.yaml", bytes) else { return };
        let paths: [&[Step]; 3] =
            [&["a".into(), "b".into()], &["list".into(), 0.into()], &["new".into(), "key".into()]];
        for (path, value) in paths.into_iter().zip([json!("1.10"), json!({"x": ["y\nz"]}), json!(null)]) {
            if editor.set(path, &value).is_ok() {
                assert_eq!(Editor::new("values.yaml", &editor.bytes()).unwrap().get(path), Some(&value));
            }
        }
        let _ = (editor.insert_after(&["list".into()], 0, &json!({"name": "é"})), editor.remove(paths[0]));
        assert_eq!(Editor::new("values.yaml", &editor.bytes()).unwrap().documents(), editor.documents());
    })
}

pub fn criteria() -> Target {
    let words = &["<", ">", "=", "%", "+", "-", ".", "e", "inf", "NaN", "e308", "e-400"];
    Target::of_text(&["<600", "<=+10%", ">= -8.5 %", "=0", ">+1e3"], words, |text| {
        let Ok(criterion) = Criterion::parse(text) else { return };
        assert_eq!(Criterion::parse(&criterion.text).unwrap().text, criterion.text);
        for baseline in [None, Some(0.0), Some(-3.5), Some(1e9)] {
            // The history keeps it as JSON, which has no infinity.
            assert!(criterion.target(baseline).is_none_or(f64::is_finite));
            assert!(!criterion.is_met(f64::NAN, baseline) || criterion.target(baseline).is_none());
        }
    })
}

/// The metadata that `sops` gets for a project's age key names no other kind of key.
pub fn sops_files() -> Target {
    let seeds = [
        "a: ENC[AES256_GCM,data:x,type:str]\nsops:\n  kms: [{arn: x}]\n  age: [{recipient: r, enc: e}]\n  mac: ENC[AES256_GCM,]\n",
        r#"{"data": "ENC[AES256_GCM,]", "sops": {"key_groups": [{"hc_vault": [{}], "age": []}], "mac": "ENC[AES256_GCM,]"}}"#,
        "A=ENC[AES256_GCM,]\nsops_kms__list_0__map_arn=x\nsops_age__list_0__map_enc=e\nsops_mac=ENC[AES256_GCM,]\n",
    ];
    Target::new(
        &seeds,
        &["sops", "SOPS", "sops_", "kms", "<<: ", "&a ", "*a", "\n---\n", "[", "{", "}", "null"],
        |bytes| {
            let Ok(Some(sealed)) =
                EncryptedFile::read(&SourceFile { path: "secret".to_owned(), blob: Blob::new(bytes) })
            else {
                return;
            };
            let Ok(text) = sealed.with_only_age_keys() else { return };
            if sealed.format.name() == "dotenv" {
                return assert!(!text.lines().any(|line| line.starts_with("sops_kms")));
            }
            let first = text.split("\n---").next().unwrap();
            let Some(documents) = read(first.as_bytes()) else { return };
            let metadata = &documents[0]["sops"];
            let groups = metadata["key_groups"].as_array().into_iter().flatten();
            assert!(
                metadata.is_object()
                    && groups.chain([metadata]).all(|keys| keys["kms"].is_null() && keys["hc_vault"].is_null())
            );
        },
    )
}
