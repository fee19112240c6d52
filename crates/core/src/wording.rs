//! Pieces of sentences: suggestions, lists, counts, figures and shortened text.

use std::fmt;

/// Returns a hint for a name that is not among `known`. It suggests the nearest name, or else lists the choices.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>, what: &str) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if known.is_empty() => format!("there are no {what}"),
        None => format!("the {what} are: {}", list(&known, 12)),
    }
}

/// Returns the known name that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // The edit distance takes quadratic time, and no real name is this long.
    if name.len() > 256 {
        return None;
    }
    let name = name.to_lowercase();
    let distances = known.into_iter().map(|known| (strsim::osa_distance(&name, &known.to_lowercase()), known));
    distances.filter(|(distance, known)| *distance <= known.len().div_ceil(3)).min().map(|(_, known)| known)
}

/// Lists at most `max_items` items, as in `a, b and 3 more`.
pub fn list(items: &[impl fmt::Display], max_items: usize) -> String {
    let shown = items.iter().take(max_items).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(max_items) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Puts a number before a noun, as in `1 object` and `2 objects`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats a number to four significant digits, but keeps every digit before the decimal point.
pub fn figure(number: f64) -> String {
    let decimals = if number == 0.0 { 0.0 } else { (3.0 - number.abs().log10().floor()).clamp(0.0, 12.0) };
    let text = format!("{number:.*}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

/// Returns the first `max_length` characters, followed by an ellipsis if there were more.
pub fn clipped(text: &str, max_length: usize) -> String {
    match text.char_indices().nth(max_length) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_a_near_name_or_else_lists_the_choices() {
        assert_eq!(suggest("clsuter", ["namespace", "cluster"], "keys"), "did you mean `cluster`?");
        assert_eq!(suggest("colour", ["namespace", "quota"], "keys"), "the keys are: namespace, quota");
        assert_eq!(suggest("carts", [], "services"), "there are no services");
    }

    #[test]
    fn figures_keep_four_digits() {
        assert_eq!(
            [0.0, 100.0, 0.000_123_456, 12.3456, -123_456.7].map(figure),
            ["0", "100", "0.0001235", "12.35", "-123457"]
        );
    }
}
