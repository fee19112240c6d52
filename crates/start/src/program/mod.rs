//! The command line of `towpath-start`, which is the first process of every container that a service definition
//! describes. Its main command, `run`, is in `runner.rs`.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(target_os = "linux")]
mod account;
#[cfg(target_os = "linux")]
mod api;
#[cfg(target_os = "linux")]
mod command_line;
#[cfg(target_os = "linux")]
mod dependencies;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod restart_state;
#[cfg(target_os = "linux")]
mod runner;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use crate::workflow::LOG_PREFIX;

type Result<T, E = String> = std::result::Result<T, E>;

const USAGE: &str = "Starts a container of a Towpath service definition. Towpath writes these commands into its Pods.

Usage: towpath-start COMMAND

  install FOLDER                 copy this program into the folder
  run NAME [CONFIG [NOTES]]      carry out the workflow of a container or of a single command
  started NAME [NOTES]           succeed if that container has got past its post commands
  script SCRIPT                  become a probe's command, with its secrets filled in
  words PROGRAM [ARGUMENT]...    the same, with no shell
  as USER PROGRAM [ARGUMENT]...  become the user, unless that is empty, and then the program";

fn log(message: impl Display) {
    // One write, so that it does not mix with a child's output. A closed log must not end the service.
    let _ = std::io::stderr().write_all(format!("{LOG_PREFIX}{message}\n").as_bytes());
}

#[cfg(target_os = "linux")]
pub fn main() -> ExitCode {
    use std::path::Path;

    use crate::workflow::{CONFIG_FOLDER, CommandLine, PROGRAM_FOLDER};

    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_str().unwrap_or("")).collect();
    let folder = |index: usize, default: &'static str| arguments.get(index).map_or(Path::new(default), Path::new);
    let probe = |line| {
        let words = command_line::words(&line, Path::new(CONFIG_FOLDER))?;
        let words: Vec<_> = words.into_iter().map(Into::into).collect();
        let (program, arguments) = words.split_first().ok_or("the probe is empty")?;
        Ok(account::become_program("", program, arguments))
    };
    let outcome = match words[..] {
        ["install", _] => files::install(folder(1, PROGRAM_FOLDER)).map(|()| 0),
        ["run", name, ..] if words.len() <= 4 => runner::run(name, folder(2, CONFIG_FOLDER), folder(3, PROGRAM_FOLDER)),
        ["started", name] | ["started", name, _] => runner::has_started(name, folder(2, PROGRAM_FOLDER)).map(|()| 0),
        ["script", script] => probe(CommandLine::Script(script.to_owned())),
        ["words", ..] => probe(CommandLine::Words(words[1..].iter().copied().map(str::to_owned).collect())),
        ["as", user, _, ..] => Ok(account::become_program(user, &arguments[2], &arguments[3..])),
        ["--version" | "-V"] => print_line(concat!("towpath-start ", env!("CARGO_PKG_VERSION"))),
        ["--help" | "-h"] => print_line(USAGE),
        _ => writeln!(std::io::stderr(), "{USAGE}").map(|()| 2).map_err(|error| error.to_string()),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        log(error);
        1
    }))
}

fn print_line(text: &str) -> Result<u8> {
    writeln!(std::io::stdout(), "{text}").map(|()| 0).map_err(|error| error.to_string())
}

#[cfg(not(target_os = "linux"))]
pub fn main() -> ExitCode {
    log("it runs only on Linux");
    ExitCode::FAILURE
}
