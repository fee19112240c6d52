//! Escapes untrusted text for Markdown. All text from a repository, a cluster or a person must pass through here.

use towpath_core::wording::clipped;

const MAX_SPAN_LENGTH: usize = 600;

/// Whether a character could start a new line, or change the direction of the text around it.
fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\t') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn longest_run_of_backticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

/// Writes text as a code span on one line. A zero-width space follows each `@`, so that tools which read the raw text
/// see no mention.
pub fn code(text: impl ToString) -> String {
    let text = clipped(&text.to_string(), MAX_SPAN_LENGTH).replace(is_unsafe, " ").replace('@', "@\u{200b}");
    let ticks = "`".repeat(longest_run_of_backticks(&text) + 1);
    let padding = if ticks.len() > 1 || text.is_empty() { " " } else { "" };
    format!("{ticks}{padding}{text}{padding}{ticks}")
}

/// Writes a code span for a table's cell, where a bar would end the cell even inside code.
pub fn cell(text: impl ToString) -> String {
    code(text.to_string().replace('|', "¦"))
}

/// Writes code inside an HTML tag, where Markdown's code spans do not work. Only the characters of ordinary names are
/// kept.
pub fn html_code(text: impl ToString) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " -_./:".contains(c);
    format!("<code>{}</code>", clipped(&text.to_string(), 200).replace(|c| !is_plain(c), "?"))
}

/// Writes a fenced diff. Each line starts with a space or a diff's mark, because GitLab would take a line such as
/// `/close` for a command.
pub fn diff_block<'a>(lines: impl IntoIterator<Item = &'a str>) -> String {
    let line = |line: &str| {
        let indent = if line.starts_with([' ', '+', '-', '~']) || line.starts_with("@@") { "" } else { " " };
        format!("{indent}{}\n", line.replace(is_unsafe, " "))
    };
    let text: String = lines.into_iter().map(line).collect();
    let fence = "`".repeat(longest_run_of_backticks(&text).max(2) + 1);
    format!("{fence}diff\n{text}{fence}\n")
}

/// Writes a link. `url` must come from the forge itself or from the base branch's settings.
pub fn link(label: &str, url: &str) -> String {
    format!("[{label}](<{}>)", url.replace(|c: char| c.is_whitespace() || "<>\\".contains(c), ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_span_or_its_block() {
        assert_eq!(code("a`` @all\r\n# b"), "``` a`` @\u{200b}all  # b ```");
        assert_eq!(diff_block([" ````", "/merge\r```", "+ok"]), "`````diff\n ````\n /merge ```\n+ok\n`````\n");
        assert_eq!(html_code("</code>@all"), "<code>?/code??all</code>");
    }
}
