//! The filters with which templates print times, figures and text.

use chrono::{DateTime, Utc};
use minijinja::Environment;

use towpath_core::wording::{clipped, count, figure};
use towpath_delivery::history::Time;

pub fn add_to(environment: &mut Environment<'static>) {
    environment
        .add_filter("ago", |time: String| read_time(&time).map(|time| ago(time, Utc::now())).unwrap_or_default());
    environment.add_filter("until", until);
    environment.add_filter("clock", clock);
    environment.add_filter("count", |number: usize, noun: String| count(number, &noun));
    environment.add_filter("figure", figure);
    environment.add_filter("clip", clip);
    environment.add_filter("plain", plain);
}

fn read_time(text: &str) -> Option<Time> {
    DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc())
}

fn span(seconds: i64) -> String {
    match seconds {
        ..90 => format!("{seconds} s"),
        90..5400 => format!("{} min", (seconds + 30) / 60),
        5400..172_800 => format!("{} h", (seconds + 1800) / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

fn ago(time: Time, now: Time) -> String {
    match (now - time).num_seconds() {
        ahead @ ..0 => format!("in {}", span(-ahead)),
        0..60 => "just now".to_owned(),
        60..90 => "1 min ago".to_owned(),
        past => format!("{} ago", span(past)),
    }
}

/// Prints the time from `start` to `end`, or to now if there is no end.
fn until(start: String, end: Option<String>) -> String {
    let end = end.as_deref().and_then(read_time).unwrap_or_else(Utc::now);
    read_time(&start).map(|start| span((end - start).num_seconds().max(0))).unwrap_or_default()
}

fn clock(time: String) -> String {
    read_time(&time).map(|time| time.format("%Y-%m-%d %H:%M:%S UTC").to_string()).unwrap_or_default()
}

/// Shortens text to `max_length`. The ellipsis counts towards that length, since a drawing has no room for more.
fn clip(text: String, max_length: usize) -> String {
    if text.chars().count() > max_length { clipped(&text, max_length.saturating_sub(1)) } else { text }
}

/// Strips terminal escapes. It works line by line, since an escape that never ends would swallow all that follows it.
fn plain(text: String) -> String {
    text.split('\n').map(|line| anstream::adapter::strip_str(line).to_string()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escape_that_never_ends_takes_only_the_rest_of_its_line() {
        assert_eq!(plain("title \x1b]0;x\n\x1b[31mERROR\x1b[0m\n".to_owned()), "title \nERROR\n");
    }
}
