//! Tells which files of a chart its `.helmignore` excludes.
//!
//! Helm applies that file itself when it renders. Towpath needs the rules only to know that it may leave out a file
//! that it cannot read, such as a Git LFS pointer. Where the answer is in doubt, the file counts as not excluded.

use crate::view::{View, child};

/// Helm adds this rule to every chart's own.
const DEFAULT_RULE: &str = "templates/.?*";

pub struct HelmIgnore {
    rules: Vec<Rule>,
}

struct Rule {
    pattern: Vec<char>,
    /// The line starts with `!`.
    is_negated: bool,
    /// The line ends with `/`.
    is_for_folders: bool,
    /// A pattern with a `/` is compared with the path from the chart's root, and any other with the last name alone.
    matches_whole_path: bool,
}

impl HelmIgnore {
    /// Reads the rules of the chart in `folder`. A `.helmignore` that cannot be read excludes nothing.
    pub fn read(view: &View, folder: &str) -> Self {
        match view.file(&child(folder, ".helmignore")) {
            Ok(Some(file)) => Self::parse(&String::from_utf8_lossy(&file.normalised().blob.bytes)),
            _ => Self::parse(""),
        }
    }

    fn parse(text: &str) -> Self {
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        Self { rules: lines.chain([DEFAULT_RULE]).map(Rule::parse).collect() }
    }

    /// Whether Helm skips the file at `path`, from the chart's root, or a folder above that file.
    pub fn excludes(&self, path: &str) -> bool {
        let mut folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        folders.any(|folder| self.excludes_entry(folder, true)) || self.excludes_entry(path, false)
    }

    /// Helm's `!` does not work as Git's does, so an entry that a negated rule names is never taken to be excluded.
    fn excludes_entry(&self, path: &str, is_folder: bool) -> bool {
        let matching: Vec<&Rule> = self.rules.iter().filter(|rule| rule.matches(path, is_folder)).collect();
        !matching.is_empty() && matching.iter().all(|rule| !rule.is_negated)
    }
}

impl Rule {
    fn parse(line: &str) -> Self {
        let pattern = line.strip_prefix('!').unwrap_or(line);
        let pattern = pattern.strip_suffix('/').unwrap_or(pattern);
        Self {
            pattern: pattern.strip_prefix('/').unwrap_or(pattern).chars().collect(),
            is_negated: line.starts_with('!'),
            is_for_folders: line.ends_with('/'),
            matches_whole_path: pattern.contains('/'),
        }
    }

    fn matches(&self, path: &str, is_folder: bool) -> bool {
        if self.is_for_folders && !is_folder {
            return false;
        }
        let compared = if self.matches_whole_path { path } else { path.rsplit('/').next().unwrap_or(path) };
        matches_glob(&self.pattern, &compared.chars().collect::<Vec<_>>())
    }
}

/// Matches as Go's `filepath.Match` does: `*` and `?` stop at a `/`, `[a-z]` and `[^a-z]` are classes, and `\` escapes.
fn matches_glob(mut pattern: &[char], mut text: &[char]) -> bool {
    // After a mismatch, the last `*` takes one more character. This holds what follows that `*`, and the text after it.
    let mut last_star: Option<(&[char], &[char])> = None;
    loop {
        if let ['*', rest @ ..] = pattern {
            pattern = rest;
            last_star = Some((pattern, text));
            continue;
        }
        let Some((next, remaining_text)) = text.split_first() else { return pattern.is_empty() };
        if let Some(remaining_pattern) = match_one_character(pattern, *next) {
            pattern = remaining_pattern;
            text = remaining_text;
            continue;
        }
        match last_star {
            Some((after_star, [taken, rest @ ..])) if *taken != '/' => {
                pattern = after_star;
                text = rest;
                last_star = Some((pattern, text));
            }
            _ => return false,
        }
    }
}

/// Returns the rest of the pattern if its first element matches `character`. A malformed element matches nothing.
fn match_one_character(pattern: &[char], character: char) -> Option<&[char]> {
    let (is_match, rest) = match pattern {
        ['?', rest @ ..] => (character != '/', rest),
        ['[', '^', class @ ..] => {
            let (is_member, rest) = match_class(class, character)?;
            (!is_member, rest)
        }
        ['[', class @ ..] => match_class(class, character)?,
        _ => {
            let (literal, rest) = split_literal(pattern)?;
            (literal == character, rest)
        }
    };
    is_match.then_some(rest)
}

/// Returns whether the class holds `character`, and what follows the class's `]`.
fn match_class(mut class: &[char], character: char) -> Option<(bool, &[char])> {
    let mut is_member = false;
    loop {
        let (low, rest) = split_literal(class)?;
        let (high, rest) = match rest {
            ['-', rest @ ..] => split_literal(rest)?,
            _ => (low, rest),
        };
        is_member |= (low..=high).contains(&character);
        if let [']', rest @ ..] = rest {
            return Some((is_member, rest));
        }
        class = rest;
    }
}

fn split_literal(pattern: &[char]) -> Option<(char, &[char])> {
    match pattern {
        [] | ['\\'] => None,
        ['\\', literal, rest @ ..] | [literal, rest @ ..] => Some((*literal, rest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_excluded_by_helms_rules() {
        for (rules, path, is_excluded) in [
            ("", "logo.png", false),
            ("", "templates/.hidden", true),
            ("# logo.png", "logo.png", false),
            ("  *.png  ", "docs/logo.png", true),
            ("*.png", "logo.png.bin", false),
            ("docs", "a/docs/b/logo.png", true),
            ("docs/", "docs/logo.png", true),
            ("docs/", "docs", false),
            ("/logo.png", "logo.png", true),
            ("/*.png", "docs/logo.png", false),
            ("docs/*.png", "docs/logo.png", true),
            ("docs/*.png", "docs/old/logo.png", false),
            ("docs/*.png", "old/docs/logo.png", false),
            ("logo-?.[a-p]ng", "logo-1.png", true),
            ("*.[^p]ng", "logo.png", false),
            ("a\\*", "a*", true),
            ("a\\*", "ab", false),
            ("[a", "a", false),
            ("*.png\n!logo.png", "logo.png", false),
            ("*.png\n!logo.png", "other.png", true),
        ] {
            assert_eq!(HelmIgnore::parse(rules).excludes(path), is_excluded, "{rules:?} and {path}");
        }
    }
}
