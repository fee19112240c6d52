//! Tests that every command's `--help` has an example, and that the example parses.

use clap::{Command, CommandFactory, FromArgMatches};

use super::Cli;

/// The arguments that a shell would give `towpath` on this line, which may use single quotes, `|`, `>` and `<(…)`.
fn arguments(line: &str) -> Option<Vec<&str>> {
    let command = line.split_once("towpath ")?.1.split(['|', '>', ')']).next()?;
    let mut words = Vec::new();
    for (index, piece) in command.split('\'').enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted { words.push(piece) } else { words.extend(piece.split_whitespace()) }
    }
    Some(words)
}

/// `path` has the names of the subcommands that lead to `command`.
fn check(command: &Command, path: &[&str]) {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  ")).filter_map(arguments).collect();
    assert!(!examples.is_empty(), "`towpath {} --help` has no example", path.join(" "));
    for example in examples {
        assert!(example.starts_with(path), "{example:?} is no example of {path:?}");
        let matches = Cli::command().try_get_matches_from(["towpath"].iter().chain(&example));
        if let Err(error) = matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
            panic!("{example:?} does not parse: {error}");
        }
    }
    for subcommand in command.get_subcommands() {
        check(subcommand, &[path, &[subcommand.get_name()]].concat());
    }
}

#[test]
fn every_command_has_an_example_that_parses() {
    check(&Cli::command(), &[]);
}

#[test]
fn an_example_is_split_as_a_shell_would() {
    assert_eq!(arguments("  towpath reject --reason 'not now' > log").unwrap(), ["reject", "--reason", "not now"]);
    assert_eq!(arguments("  source <(towpath completions bash)").unwrap(), ["completions", "bash"]);
}
