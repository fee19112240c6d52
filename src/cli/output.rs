//! Printing: results to stdout, all else to stderr, colour only where it is wanted.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Styles text and replaces its control characters. All text from a repository or a cluster must go through here, so
/// that it cannot control the terminal.
pub fn paint(style: Style, text: impl Display) -> String {
    let text = text.to_string().replace(|c: char| c.is_control() && c != '\t', " ");
    format!("{style}{text}{style:#}")
}

/// Reports the first failed write, such as to a full disk. A closed pipe, as after `head`, is not a failure.
fn check(written: io::Result<()>) {
    if let Some(error) = written.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
        && !HAS_FAILED.swap(true, Ordering::Relaxed)
    {
        problem(&Problem::new(format!("cannot write the output: {error}")).hint("send it to a place that has room"));
    }
}

/// Whether any result could not be written.
pub fn has_failed() -> bool {
    HAS_FAILED.load(Ordering::Relaxed)
}

pub fn raw(text: &str) {
    check(io::stdout().write_all(text.as_bytes()));
}

pub fn line(text: impl Display) {
    check(writeln!(anstream::stdout(), "{text}"));
}

pub fn json(value: &impl Serialize) {
    raw(&(serde_json::to_string_pretty(value).unwrap_or_default() + "\n"));
}

/// Prints a line to stderr.
pub fn stderr_line(text: impl Display) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

pub fn problem(problem: &Problem) {
    stderr_line(format_problem(problem));
}

pub fn format_problem(problem: &Problem) -> String {
    let (label, colour) = if problem.is_error() { ("error", RED) } else { ("warning", YELLOW) };
    let mut lines = vec![format!("{}: {}", paint(colour.bold(), label), paint(BOLD, &problem.message))];
    if let Some(location) = &problem.location {
        lines.push(format!("  {} {}", paint(CYAN, "-->"), paint(PLAIN, location)));
        if let Some(number) = location.line
            && let Some(source) = &location.source
        {
            lines.push(format!("{} {}", paint(CYAN, format!("{number:>5} |")), paint(PLAIN, source)));
        }
    }
    if let Some(hint) = &problem.hint {
        lines.push(format!("  {}: {}", paint(CYAN, "hint"), paint(PLAIN, hint)));
    }
    lines.join("\n")
}

/// One cause often fails several services, and is printed once for all of them.
pub fn problems_by_service<'a>(problems: impl Iterator<Item = (ServiceId, &'a Problem)>) {
    let mut order = Vec::new();
    let mut affected: BTreeMap<&Problem, Vec<ServiceId>> = BTreeMap::new();
    for (id, problem) in problems {
        if !affected.contains_key(problem) {
            order.push(problem);
        }
        affected.entry(problem).or_default().push(id);
    }
    for problem in order {
        self::problem(&problem.clone().about(towpath_core::wording::list(&affected[problem], 3)));
    }
}

pub fn diff(text: &str, indent: &str) -> String {
    let style = |line: &str| match line.as_bytes().first() {
        Some(b'+') => GREEN,
        Some(b'-') => RED,
        Some(b'@') => DIM,
        _ => PLAIN,
    };
    text.lines().map(|line| format!("{indent}{}\n", paint(style(line), line))).collect()
}

/// A service's name, or what stands for the objects that belong to none.
pub fn row_name<'a>(stage: &str, service: &'a str) -> &'a str {
    match (stage, service) {
        ("", "") => "(cluster-classes)",
        (_, "") => "(stage)",
        _ => service,
    }
}
