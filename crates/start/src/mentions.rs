//! Scans a Jinja template for everything that it could read, whichever way its conditions go. The result may name too
//! much, but never too little.

use std::collections::BTreeSet;

#[derive(Debug, Default, PartialEq)]
pub struct Mentions {
    /// These are the names of all variables and functions.
    pub names: BTreeSet<String>,
    /// These are the variables with the keys that follow them, as in `db.port` and `db["port"]`.
    pub paths: BTreeSet<Vec<String>>,
    /// These paths go through a filter other than `default`. Each comes with its line.
    pub filtered: Vec<(Vec<String>, u32)>,
    /// These are the quoted strings, among which are the names of included templates.
    pub texts: BTreeSet<String>,
    /// These are the length and the line of the longest tag. The length limits how deep an expression can be.
    pub longest_tag: (usize, u32),
}

impl Mentions {
    pub fn of(template: &str) -> Self {
        let mut mentions = Self::default();
        let mut rest = template;
        let mut line = 1;
        while let Some((before, opened)) = rest.split_once('{') {
            line += lines_in(before);
            rest = match opened.as_bytes().first() {
                Some(b'{') => mentions.read_tag(&opened[1..], "}}", line),
                Some(b'%') if tag_name(&opened[1..]) == "raw" => after(opened, "endraw"),
                Some(b'%') => mentions.read_tag(&opened[1..], "%}", line),
                Some(b'#') => after(opened, "#}"),
                _ => opened,
            };
            line += lines_in(&opened[..opened.len() - rest.len()]);
        }
        mentions
    }

    /// Records what one tag mentions, and returns the text that follows the tag.
    fn read_tag<'a>(&mut self, mut rest: &'a str, closing: &str, line: u32) -> &'a str {
        let mut braces = 0_usize;
        let mut previous = ' ';
        let length = rest.len();
        while let Some(next) = rest.chars().next() {
            if braces == 0 && rest.starts_with(closing) {
                break;
            } else if let Some((text, following)) = split_quoted(rest) {
                self.texts.insert(text.to_owned());
                rest = following;
            } else if is_in_name(next) && matches!(previous, '.' | '|') {
                rest = split_name(rest).1;
            } else if is_in_name(next) {
                rest = self.read_path(rest, line);
            } else {
                match next {
                    '{' => braces += 1,
                    '}' => braces = braces.saturating_sub(1),
                    _ => {}
                }
                rest = &rest[next.len_utf8()..];
            }
            if !next.is_whitespace() {
                previous = next;
            }
        }
        self.longest_tag = self.longest_tag.max((length - rest.len(), line));
        rest
    }

    fn read_path<'a>(&mut self, text: &'a str, line: u32) -> &'a str {
        let (first, mut rest) = split_name(text);
        let mut path = vec![first.to_owned()];
        let key_at = |rest: &'a str| match rest.strip_prefix('.') {
            Some(rest) => Some(split_name(rest)).filter(|(key, rest)| !key.is_empty() && !rest.starts_with('(')),
            None => split_quoted(rest.strip_prefix('[')?).and_then(|(key, rest)| Some((key, rest.strip_prefix(']')?))),
        };
        while let Some((key, following)) = key_at(rest) {
            path.push(key.to_owned());
            rest = following;
        }
        if rest.trim_start().strip_prefix('|').is_some_and(|filter| tag_name(filter) != "default") {
            self.filtered.push((path.clone(), line));
        }
        self.names.insert(first.to_owned());
        self.paths.insert(path);
        rest
    }
}

fn lines_in(text: &str) -> u32 {
    text.bytes().filter(|byte| *byte == b'\n').count() as u32
}

fn after<'a>(text: &'a str, end: &str) -> &'a str {
    text.split_once(end).map_or("", |(_, rest)| rest)
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|letter| !is_in_name(letter)).unwrap_or(text.len()))
}

fn tag_name(text: &str) -> &str {
    split_name(text.trim_start_matches(['-', '+']).trim_start()).0
}

/// If `text` starts with a quoted string, returns the string's content and what follows it.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let quote = text.chars().next().filter(|first| matches!(first, '"' | '\''))?;
    let inner = &text[1..];
    let mut is_escaped = false;
    let end = inner.find(|letter| {
        let is_end = letter == quote && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        is_end
    });
    Some(end.map_or((inner, ""), |end| (&inner[..end], &inner[end + 1..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_where_its_keys_are_no_longer_written_out() {
        let cases = [
            ("a.b {{ c.d['e'].f }} {# {{ g }} #}", "c.d.e.f"),
            ("{{ a.b.items() }}{{ c[d].e }}", "a.b c d"),
            ("{{ '}} a' ~ b | upper }}", "b"),
            ("{{ {'a': {'b': 1}} ~ c }}", "1 c"),
            ("{% raw %}{{ a' }}{% endraw %}{%- set b = b.c %}", "b b.c set"),
            ("é{ {{ 'never closed", ""),
        ];
        for (template, expected) in cases {
            let paths: Vec<String> = Mentions::of(template).paths.iter().map(|path| path.join(".")).collect();
            assert_eq!(paths.join(" "), expected, "{template}");
        }
        assert_eq!(Mentions::of("{{ a | default(1) }}\n{{ b|upper }}").filtered, [(vec!["b".to_owned()], 2)]);
    }
}
