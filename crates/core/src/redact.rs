//! Keeps secret values out of text that people and logs see.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::object::{Object, decoded_text, each_string};
use crate::problem::Problem;

pub const MASK: &str = "***";

/// This annotation holds a JSON list of pointers to the fields of an object that come from decrypted values.
pub const MASKED_FIELDS: &str = "towpath.dev/masked";
/// Away from the Secret that holds it, a shorter value cannot be told from an ordinary word or number.
const MIN_SECRET_LENGTH: usize = 6;
/// A piece of a secret at the edge of an excerpt is masked from this length on. Less reveals next to nothing.
const MIN_FRAGMENT_LENGTH: usize = 4;

/// Masks known secret values, in each spelling that a program might print.
#[derive(Clone, Default)]
pub struct Redactor {
    spellings: BTreeSet<String>,
    /// These are the single lines of multi-line secrets. They are masked in messages, but not in diffs, where such
    /// lines are too common.
    lines: BTreeSet<String>,
}

impl Redactor {
    pub fn of<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut redactor = Self::default();
        for object in objects {
            redactor.learn_object(object);
        }
        redactor
    }

    pub fn extend(&mut self, other: &Self) {
        self.spellings.extend(other.spellings.iter().cloned());
        self.lines.extend(other.lines.iter().cloned());
    }

    pub fn learn_object(&mut self, object: &Value) {
        for value in secret_values(object) {
            self.learn(&value);
        }
    }

    pub fn learn(&mut self, value: &str) {
        if value.trim().len() >= MIN_SECRET_LENGTH {
            self.spellings.extend(spellings(value));
            // A YAML parser quotes `*name` without its star.
            let without_punctuation = value.trim_matches(|c: char| !c.is_alphanumeric());
            if without_punctuation.len() >= MIN_SECRET_LENGTH {
                self.spellings.insert(without_punctuation.to_owned());
            }
        }
        if value.contains('\n') {
            let lines = value.lines().map(str::trim).filter(|line| line.len() >= MIN_SECRET_LENGTH);
            self.lines.extend(lines.map(str::to_owned));
        }
    }

    /// Learns a value and each of its lines as secrets, for text that is masked one line at a time.
    pub fn learn_lines(&mut self, value: &str) {
        self.learn(value);
        for line in value.lines() {
            self.learn(line);
        }
    }

    pub fn text(&self, text: &str) -> String {
        mask_spans(text, find_spans(text, &self.spellings))
    }

    /// Masks a program's message, which may have cut a secret at the end of a line, or joined its lines.
    pub fn message(&self, text: &str) -> String {
        mask_spans(text, find_spans(text, self.spellings.iter().chain(&self.lines)))
    }

    /// Masks a piece of a longer text, which may begin or end in the middle of a secret.
    pub fn excerpt(&self, text: &str) -> String {
        let mut spans = find_spans(text, self.spellings.iter().chain(&self.lines));
        // A character that was cut in two has become the replacement character.
        let start = text.len() - text.trim_start_matches(char::REPLACEMENT_CHARACTER).len();
        let end = text.trim_end_matches([char::REPLACEMENT_CHARACTER, '\n']).len();
        for spelling in &self.spellings {
            for (offset, _) in spelling.char_indices() {
                let (front, back) = spelling.split_at(offset);
                if front.len() >= MIN_FRAGMENT_LENGTH && text[..end].ends_with(front) {
                    spans.push((end - front.len(), end));
                }
                if back.len() >= MIN_FRAGMENT_LENGTH && text[start..].starts_with(back) {
                    spans.push((start, start + back.len()));
                }
            }
        }
        mask_spans(text, spans)
    }

    /// Masks a text that was cut short, perhaps within a secret. As much of its end is dropped as a secret could fill.
    pub fn cut_text(&self, text: &str) -> String {
        // A character that was cut in two has become the replacement character, which takes three bytes.
        let max_secret_length = self.spellings.iter().map(|spelling| spelling.len() + 2).max().unwrap_or(0);
        let masked = self.text(text);
        format!("{}...", &masked[..masked.floor_char_boundary(masked.len().saturating_sub(max_secret_length))])
    }

    /// Masks what a server said about `object`. Even the shortest of the object's secret values are hidden there.
    pub fn text_about(&self, object: &Value, text: &str) -> String {
        let short = secret_values(object).into_iter().filter(|value| value.trim().len() < MIN_SECRET_LENGTH);
        let short: BTreeSet<String> = short.flat_map(|value| spellings(&value)).collect();
        let ends_a_word = |c: char| c.is_whitespace() || "\"'`:,{}[]()".contains(c);
        let mask = |word: &str| {
            let bare = word.trim_end_matches(ends_a_word);
            if short.contains(bare) { word.replacen(bare, MASK, 1) } else { word.to_owned() }
        };
        self.text(text).split_inclusive(ends_a_word).map(mask).collect()
    }

    pub fn problem(&self, problem: Problem) -> Problem {
        Problem { message: self.message(&problem.message), ..problem }
    }
}

pub fn masked_fields(object: &Value) -> Vec<String> {
    object.annotation(MASKED_FIELDS).and_then(|list| serde_json::from_str(list).ok()).unwrap_or_default()
}

fn secret_values(object: &Value) -> Vec<String> {
    let mut values = values_by_kind(object);
    for field in masked_fields(object).iter().map(|pointer| object.at(pointer)) {
        values.extend(field.as_number().map(ToString::to_string));
        each_string(field, &mut |text| values.push(text.to_owned()));
    }
    values
}

/// Returns a Secret's values as written and as decoded, or the key that script targets expect in a ConfigMap.
fn values_by_kind(object: &Value) -> Vec<String> {
    if object.name() == "cap-values" && object["kind"] == "ConfigMap" {
        return object["data"]["ingress-key"].as_str().map(str::to_owned).into_iter().collect();
    } else if !object.group_kind().is_secret() {
        return Vec::new();
    }
    let mut values = Vec::new();
    for (_, value) in object.entries("/data").chain(object.entries("/stringData")) {
        values.push(value.to_text());
    }
    values.extend(object.entries("/data").filter_map(|(_, value)| decoded_text(value.as_str()?)));
    values
}

fn spellings(value: &str) -> Vec<String> {
    let quoted = Value::from(value).to_string();
    let escaped = &quoted[1..quoted.len() - 1];
    let html_safe = escaped.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
    let mut all = vec![value.trim().to_owned(), STANDARD.encode(value), escaped.to_owned(), html_safe];
    all.retain(|spelling| !spelling.is_empty());
    all
}

/// Returns the offsets at which each occurrence of a needle starts and ends.
fn find_spans<'a>(text: &str, needles: impl IntoIterator<Item = &'a String>) -> Vec<(usize, usize)> {
    let found = needles.into_iter().flat_map(|needle| text.match_indices(needle.as_str()));
    found.map(|(start, needle)| (start, start + needle.len())).collect()
}

/// Masks the union of the spans, so that overlapping values leave no remainder of each other.
fn mask_spans(text: &str, mut spans: Vec<(usize, usize)>) -> String {
    spans.sort_unstable();
    let mut masked = String::new();
    let mut copied = 0;
    for (start, end) in spans {
        if start >= copied {
            masked.push_str(&text[copied..start]);
            masked.push_str(MASK);
        }
        copied = copied.max(end);
    }
    masked + &text[copied..]
}

/// Masks a URL's password, or the token that stands in for its user.
pub fn url(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    match rest.rsplit_once('@') {
        Some((user, host)) if user.contains(':') || (scheme.starts_with("http") && !user.contains('/')) => {
            format!("{scheme}://{MASK}@{host}")
        }
        _ => url.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn hides_each_spelling_of_a_secret() {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"a": "pa\"ss<word", "b": 4711}});
        let redactor = Redactor::of([&secret]);
        for spelling in ["pa\"ss<word", "pa\\\"ss<word", "pa\\\"ss\\u003cword", "cGEic3M8d29yZA=="] {
            assert_eq!(redactor.text(&format!("got {spelling}.")), "got ***.");
        }
        assert_eq!(redactor.text_about(&secret, "got {Value:4711} at 47110"), "got {Value:***} at 47110");
    }

    #[test]
    fn hides_a_value_whose_base64_has_line_breaks() {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "data": {"password": "aHVudGVy\nMjI=\n"}});
        assert_eq!(Redactor::of([&secret]).text("--password=hunter22"), "--password=***");
        assert_eq!(secret.secret_data()["password"], b"hunter22");
    }

    #[test]
    fn overlapping_values_leave_nothing() {
        let mut redactor = Redactor::default();
        redactor.learn("abcdefgh");
        redactor.learn("efghijkl");
        assert_eq!(redactor.text("-abcdefghijkl-"), "-***-");
    }

    #[test]
    fn an_excerpt_shows_no_fragment_of_a_secret_wherever_it_is_cut() {
        let secret = "SÉCRÈT-WÖRD\nKEY\nAND-MORE";
        let mut redactor = Redactor::default();
        redactor.learn(secret);
        let text = format!("before {secret} after");
        for cut in 0..text.len() {
            let (front, back) = text.as_bytes().split_at(cut);
            for piece in [front, back] {
                let shown = redactor.excerpt(&String::from_utf8_lossy(piece));
                assert!(shown.chars().filter(|c| c.is_uppercase()).count() < MIN_FRAGMENT_LENGTH, "{shown}");
            }
        }
        assert_eq!(redactor.excerpt("nothing of it"), "nothing of it");
    }

    #[test]
    fn a_message_hides_the_lines_of_a_secret_that_was_cut_or_joined() {
        let mut redactor = Redactor::default();
        redactor.learn("first line\n  second line\nthird line");
        assert_eq!(redactor.message("bad: first line second line"), "bad: *** ***");
        assert_eq!(redactor.text("second line"), "second line");
    }

    #[test]
    fn urls_lose_their_credentials() {
        assert_eq!(url("https://me:p@ss/w@example.com/a.git"), "https://***@example.com/a.git");
        assert_eq!(url("https://token@example.com/a.git"), "https://***@example.com/a.git");
        assert_eq!(url("ssh://git@example.com/a.git"), "ssh://git@example.com/a.git");
    }
}
