//! Columns of text, two spaces apart, each as wide as its widest cell.

use anstyle::Style;

use super::output::{self, BOLD, paint};

pub type Row = Vec<(Style, String)>;

pub fn header(titles: &[&str]) -> Row {
    titles.iter().map(|title| (BOLD, (*title).to_owned())).collect()
}

/// The first row sets the number of columns.
pub fn lines(rows: &[Row]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|(_, text)| text.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let padded = |((style, text), width): (&(Style, String), &usize)| {
        if text.is_empty() {
            " ".repeat(*width)
        } else {
            paint(*style, text) + &" ".repeat(width - text.chars().count())
        }
    };
    rows.iter()
        .map(|row| row.iter().zip(&widths).map(padded).collect::<Vec<_>>().join("  ").trim_end().to_owned())
        .collect()
}

pub fn print(header: Row, rows: impl IntoIterator<Item = Row>) {
    let rows: Vec<Row> = std::iter::once(header).chain(rows).collect();
    for line in lines(&rows) {
        output::line(line);
    }
}

/// One page of the history. `next` is where the page after it begins.
pub fn print_page(titles: &[&str], rows: impl ExactSizeIterator<Item = Row>, next: Option<i64>) {
    match rows.len() {
        0 => output::line("There is nothing on record that matches. A new tag, or `towpath deploy`, starts a run."),
        _ => print(header(titles), rows),
    }
    if let Some(next) = next {
        output::stderr_line(format!("For older ones, add --before {next}"));
    }
}
