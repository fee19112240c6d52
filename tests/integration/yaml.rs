//! Tests that manifests are read as the real kubectl reads them, and written so that kubectl reads them back.

use serde_json::Value;

use crate::support::*;

const SCALARS: &str = r##"0644 0o644 0x1F 0b101 0888 08 -017 +12 1_000 1__0 0x_1 1e3 1E3 1.0 1.50 .5 -.5 1. 1e400 12e03456 1_0.5
    9223372036854775807 yes No ON off y N true TRUE tRue ~ null NULL Null 2020-01-01 2020-01-01T10:00:00Z 12:30:45 = 1.2.3 0x 0o8 -x _1
    "yes" '0644' "1_000" '1e3' "on" "~" "" "0888" "<<" "a:b" "#a" "\t" "\u0085" "\x7f" "é😀" "2020-01-01" "1:30" ".inf" "-" "?""##;

const STRUCTURES: &str = r#"
  tags: [!!str 12, !!float 3, !!int "7", !!binary aGVsbG8=, !custom 5]
  keys: {80: a, true: b, off: c, 1.5: d, "quoted": e, 0x10: f}
  anchors:
    one: &one {a: 1, b: 1}
    two: &two {<<: *one, b: 2, c: 2}
    chained: {<<: *two, d: 3}
    several: {<<: [*two, *one]}
    key-before-merge: {a: 0, <<: *one}
  block: |
    first
    ---
      indented: yes

    last
  folded: >-
    one
    two
  kept: |+
    text

  spaces: "  padded \n\n lines  \n"
"#;

/// Returns the `spec` of each object, as kubectl reads the text.
fn by_kubectl(world: &World, text: &str) -> Vec<Value> {
    let printed = world.run_with("kubectl annotate --local -f - -o json read=yes", text).ok().stdout;
    let objects = serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap);
    objects.filter(|object| object["kind"] == "Sample").map(|object| object["spec"].clone()).collect()
}

#[test]
fn manifests_are_read_and_written_as_kubectl_reads_them() {
    let world = World::with_no_cluster();
    let scalars: String = SCALARS.split_whitespace().map(|scalar| format!("  - {scalar}\n")).collect();
    let sample = |name: &str, spec: &str| object("example.com/v1", "Sample", name, &format!("spec:{spec}"));
    let list = "apiVersion: v1\nkind: List\nitems:\n- {apiVersion: example.com/v1, kind: Sample, metadata: {name: listed}, spec: 0755}\n";
    let text = [
        sample("scalars", &format!("\n{scalars}")),
        "# empty\n".to_owned(),
        sample("structures", STRUCTURES),
        list.to_owned(),
    ]
    .join("---\n");
    world.service("samples", std::slice::from_ref(&text));

    let expected = by_kubectl(&world, &text);
    assert_eq!((expected.len(), &expected[0][0]), (3, &Value::from(420)));
    let read = world.towpath("render --service samples -o json").ok().json();
    assert_eq!(read["items"].as_array().unwrap().iter().map(|item| item["spec"].clone()).collect::<Vec<_>>(), expected);
    assert_eq!(by_kubectl(&world, &world.towpath("render").ok().stdout), expected);

    // The same values come through Kustomize unchanged as well.
    world.write("stages/dev/samples/patches/a.yaml", "kind: Sample\nmetadata: {name: structures, labels: {a: b}}");
    assert_eq!(by_kubectl(&world, &world.towpath("render").ok().stdout), expected);
}
