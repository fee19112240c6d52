//! Makes a copy of a chart in which `now` gives another time, so that comparing two renders shows what depends on it.
//!
//! Rendering the chart itself twice does not show that: a date, or a time in whole seconds, is the same in both.

use std::ops::Range;

use chrono::{DateTime, TimeDelta, Utc};

use super::inspect::is_packed_chart;
use towpath_config::SourceFile;
use towpath_config::packing;
use towpath_core::problem::Result;

/// The chart's files with every `now` in their templates fixed at a time whose every part differs from the present.
pub fn at_another_time(files: Vec<SourceFile>, now: DateTime<Utc>) -> Result<Vec<SourceFile>> {
    let later = now + TimeDelta::days(397) + TimeDelta::hours(1) + TimeDelta::minutes(7) + TimeDelta::seconds(30);
    let call = format!("(toDate `2006-01-02T15:04:05Z07:00` `{}`)", later.format("%Y-%m-%dT%H:%M:%SZ"));
    files.into_iter().map(|file| with_call(file, &call)).collect()
}

/// Replaces each call of `now` in a template, or in the templates of a packed chart, with `call`.
/// `inspect` has already refused archives that are too large or nest too deep.
fn with_call(file: SourceFile, call: &str) -> Result<SourceFile> {
    if is_packed_chart(&file.path) {
        let inside = packing::unpack(&file.blob.bytes)?.into_iter().map(|file| with_call(file, call));
        return Ok(SourceFile::new(file.path, packing::pack(&inside.collect::<Result<Vec<_>>>()?)?));
    }
    let Ok(text) = std::str::from_utf8(&file.blob.bytes) else { return Ok(file) };
    if !is_template(&file.path) {
        return Ok(file);
    }
    let mut changed = String::new();
    let mut copied = 0;
    for place in calls_of_now(text) {
        changed.push_str(&text[copied..place.start]);
        changed.push_str(call);
        copied = place.end;
    }
    changed.push_str(&text[copied..]);
    Ok(SourceFile::new(file.path, changed))
}

/// Returns whether Helm renders this file. Other files may hold Go templates for another program, such as alert texts.
pub fn is_template(path: &str) -> bool {
    path.contains("/templates/")
}

/// Where a Go template calls `now`: within `{{ }}`, outside strings and comments, and not as a field or a variable.
pub fn calls_of_now(text: &str) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let after = |end: &str, from: usize| text[from..].find(end).map_or(text.len(), |found| from + found + end.len());
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let mut calls = Vec::new();
    let mut at = after("{{", 0);
    while at < bytes.len() {
        match &bytes[at..] {
            [b'}', b'}', ..] => at = after("{{", at),
            [b'/', b'*', ..] => at = after("*/", at + 2),
            [b'`', ..] => at = after("`", at + 1),
            [quote @ (b'"' | b'\''), ..] => at = end_of_string(bytes, at + 1, *quote),
            [first, rest @ ..] if is_in_name(first) || matches!(first, b'.' | b'$') => {
                let end = at + 1 + rest.iter().take_while(|byte| is_in_name(byte)).count();
                if &bytes[at..end] == b"now" {
                    calls.push(at..end);
                }
                at = end;
            }
            _ => at += 1,
        }
    }
    calls
}

fn end_of_string(bytes: &[u8], mut at: usize, quote: u8) -> usize {
    while let Some(&byte) = bytes.get(at) {
        if byte == quote || byte == b'\n' {
            return at + 1;
        }
        at += if byte == b'\\' { 2 } else { 1 };
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_of_now_is_replaced() {
        let cases = [
            ("now {{ now | date \"2006\" }} now", "now {{ THEN | date \"2006\" }} now"),
            ("{{- (now).Unix -}}{{now.Year}}", "{{- (THEN).Unix -}}{{THEN.Year}}"),
            ("{{ $now := now }}{{ $now }}{{ .Values.now }}", "{{ $now := THEN }}{{ $now }}{{ .Values.now }}"),
            ("{{ \"é \\\" now }}\" now }}", "{{ \"é \\\" now }}\" THEN }}"),
            ("{{`{{ now }}`}}{{/* it's now */}}{{ nowhere }}", "{{`{{ now }}`}}{{/* it's now */}}{{ nowhere }}"),
            ("{{ \"never ends\\", "{{ \"never ends\\"),
        ];
        for (template, expected) in cases {
            let changed = with_call(SourceFile::new("chart/templates/a.yaml", template), "THEN").unwrap();
            assert_eq!(std::str::from_utf8(&changed.blob.bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_packed_subchart_is_changed_too_and_its_other_files_are_not() {
        let inside = ["db/files/alert.txt", "db/templates/a.yaml"].map(|path| SourceFile::new(path, "{{ now }}"));
        let packed = SourceFile::new("chart/charts/db.tgz", packing::pack(&inside).unwrap());
        let changed = packing::unpack(&with_call(packed, "THEN").unwrap().blob.bytes).unwrap();
        let texts: Vec<&[u8]> = changed.iter().map(|file| &*file.blob.bytes).collect();
        assert_eq!(texts, [&b"{{ now }}"[..], b"{{ THEN }}"]);
    }
}
