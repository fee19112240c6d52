//! Writes block-style YAML, quoting whatever a reader could take for something else.

use std::fmt::Write;

use serde_json::{Map, Value};

use super::{Content, scalar};

/// These keys come first in an object, as people write them. All other keys are sorted.
const LEADING_KEYS: [&str; 5] = ["apiVersion", "kind", "name", "metadata", "triggeredOn"];

/// YAML allows no longer key without a `?`.
const MAX_SIMPLE_KEY_LENGTH: usize = 1000;

pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write_inline(&mut out, value, 0);
    out
}

/// Writes a value from the middle of a line; its further lines are indented.
fn write_inline(out: &mut String, value: &Value, indent: usize) {
    match value {
        Value::Object(map) if !map.is_empty() => write_map(out, map, indent),
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                pad(out, if index == 0 { 0 } else { indent });
                out.push_str("- ");
                write_inline(out, item, indent + 2);
            }
        }
        Value::String(text) if fits_a_block(text) => {
            out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
            for line in text.lines() {
                pad(out, if line.is_empty() { 0 } else { indent.max(2) });
                let _ = writeln!(out, "{line}");
            }
        }
        Value::String(text) => {
            let _ = writeln!(out, "{}", on_one_line(text));
        }
        other => {
            let _ = writeln!(out, "{other}");
        }
    }
}

fn write_map(out: &mut String, map: &Map<String, Value>, indent: usize) {
    let leading = LEADING_KEYS.iter().filter_map(|key| map.get_key_value(*key));
    let rest = map.iter().filter(|(key, _)| !LEADING_KEYS.contains(&key.as_str()));
    for (index, (key, value)) in leading.chain(rest).enumerate() {
        pad(out, if index == 0 { 0 } else { indent });
        let key = on_one_line(key);
        if key.len() > MAX_SIMPLE_KEY_LENGTH {
            let _ = writeln!(out, "? {key}");
            pad(out, indent);
        } else {
            out.push_str(&key);
        }
        let nested_indent = match value {
            Value::Object(map) if !map.is_empty() => Some(indent + 2),
            Value::Array(items) if !items.is_empty() => Some(indent),
            _ => None,
        };
        out.push_str(if nested_indent.is_some() { ":\n" } else { ": " });
        pad(out, nested_indent.unwrap_or(0));
        write_inline(out, value, nested_indent.unwrap_or(indent + 2));
    }
}

fn pad(out: &mut String, spaces: usize) {
    out.extend(std::iter::repeat_n(' ', spaces));
}

fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn fits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\t', '\n'])
        && !text.ends_with("\n\n")
        && text.chars().all(|c| is_printable(c) || c == '\n' || c == '\t')
        && text.lines().all(|line| line.is_empty() || !line.trim().is_empty())
}

fn on_one_line(text: &str) -> String {
    if is_safe_unquoted(text) {
        return text.to_owned();
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            '\n' => quoted.push_str("\\n"),
            '\t' => quoted.push_str("\\t"),
            _ if is_printable(c) => quoted.push(c),
            _ => {
                let _ = write!(quoted, "\\u{:04x}", c as u32);
            }
        }
    }
    quoted + "\""
}

fn is_safe_unquoted(text: &str) -> bool {
    // Other YAML readers see dates, base-60 numbers or huge floats in these.
    let looks_numeric = text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "-+:._eETtZ ".contains(c))
        && (text.matches('.').count() < 2 || text.contains(':'));
    text.starts_with(|c: char| c.is_alphanumeric() || "/_$(".contains(c))
        && !looks_numeric
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !text.contains(" #")
        && text.chars().all(|c| is_printable(c) && (c == ' ' || !c.is_whitespace()))
        && matches!(scalar::resolve(text), Some(Content::Text(_)))
}
