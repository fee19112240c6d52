//! Runs Terraform's commands in one folder, and passes on what they print, masked.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Log;
use towpath_core::problem::Problem;
use towpath_core::redact::Redactor;
use towpath_io::process::how_to_get;
use towpath_io::threads::lock;

/// For an interrupted run to finish what it is doing, write its state and release its lock.
pub const GRACE: Duration = Duration::from_secs(120);
const LONGEST_LINE: u64 = 64 << 10;
const MAX_JSON: u64 = 256 << 20;
const MAX_ERRORS: usize = 10;
const LONGEST_ERROR: usize = 4000;

/// Terraform's diagnostics, each whole.
pub struct Errors(pub Vec<String>);

impl From<Problem> for Errors {
    fn from(problem: Problem) -> Self {
        Self(vec![problem.to_string()])
    }
}

struct Success {
    /// As `-detailed-exitcode` tells it.
    has_changes: bool,
    /// The standard output, where that is data and goes to no log.
    data: Vec<u8>,
}

pub struct Commands {
    pub program: String,
    pub folder: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub redactor: Redactor,
    pub log: Arc<Mutex<Log>>,
    pub deadline: Instant,
    pub stop: CancellationToken,
}

impl Commands {
    pub fn say(&self, line: &str) {
        lock(&self.log).add(&self.redactor.text(line));
    }

    pub async fn run(&self, arguments: &[&str]) -> Result<(), Errors> {
        self.say(&format!("$ {} {}", self.program, arguments.first().unwrap_or(&"")));
        self.execute(arguments, false).await.map(drop)
    }

    /// Whether it has changes. Its text goes to no log, since only its JSON tells which values are secret.
    pub async fn plan(&self, arguments: &[&str]) -> Result<bool, Errors> {
        self.say(&format!("$ {} {}", self.program, arguments.first().unwrap_or(&"")));
        Ok(self.execute(arguments, true).await?.has_changes)
    }

    /// What it prints holds secrets, so it goes to no log.
    pub async fn read(&self, arguments: &[&str]) -> Result<Value, Errors> {
        let output = self.execute(arguments, true).await?.data;
        let strange = |_| {
            let problem = Problem::new(format!("`{} {}` printed no JSON", self.program, arguments.join(" ")));
            problem.hint("check that --terraform-program names OpenTofu or Terraform itself").into()
        };
        if output.trim_ascii().is_empty() { Ok(Value::Null) } else { serde_json::from_slice(&output).map_err(strange) }
    }

    async fn execute(&self, arguments: &[&str], is_data: bool) -> Result<Success, Errors> {
        let mut command = Command::new(&self.program);
        // The module gets none of Towpath's own credentials.
        std::env::vars_os()
            .filter(|(name, _)| name.to_string_lossy().starts_with("TOWPATH_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.args(arguments).current_dir(&self.folder).envs(&self.environment).kill_on_drop(true);
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| {
            Problem::new(format!("cannot start `{}`: {error}", self.program)).hint(how_to_get(&self.program))
        })?;
        let (id, stdout, stderr) =
            (child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)), child.stdout.take(), child.stderr.take());
        let output = async {
            let mut data = Vec::new();
            match stdout {
                Some(stdout) if is_data => _ = stdout.take(MAX_JSON).read_to_end(&mut data).await,
                stdout => _ = self.pass_on(stdout).await,
            }
            data
        };
        let interrupt = async {
            let why = tokio::select! {
                () = self.stop.cancelled() => "it was interrupted",
                () = tokio::time::sleep_until(self.deadline) => "it passed its `timeout`",
            };
            self.say(&format!("Stopping, since {why}."));
            if let Some(id) = id {
                let _ = kill_process(id, Signal::INT);
            }
            tokio::time::sleep(GRACE).await;
        };
        let ended = tokio::select! {
            ended = async { tokio::join!(child.wait(), output, self.pass_on(stderr)) } => Some(ended),
            () = interrupt => None,
        };
        let Some((status, data, complaints)) = ended else {
            let problem = Problem::new(format!("`{}` did not stop, and was killed", self.program));
            return Err(problem.hint("look for resources that it made and did not record").into());
        };
        let mut errors = diagnostics(&complaints);
        match status.as_ref().ok().and_then(|status| status.code()) {
            Some(0) => return Ok(Success { has_changes: false, data }),
            Some(2) if arguments.contains(&"-detailed-exitcode") && !complaints.contains("Error: ") => {
                return Ok(Success { has_changes: true, data });
            }
            _ if Instant::now() >= self.deadline => {
                errors.insert(0, "the run passed its `timeout`, and was stopped".to_owned())
            }
            _ if errors.is_empty() => errors.push(format!(
                "`{}` ended with {}",
                self.program,
                status.map_or_else(|error| error.to_string(), |status| status.to_string())
            )),
            _ => {}
        }
        Err(Errors(errors))
    }

    /// Adds what it reads to the log, masked, and returns the start of that. An overlong line loses its end.
    async fn pass_on(&self, pipe: Option<impl AsyncRead + Unpin>) -> String {
        let (Some(pipe), mut kept, mut line) = (pipe, String::new(), Vec::new()) else { return String::new() };
        let (mut reader, mut is_cut) = (BufReader::new(pipe), false);
        while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
            let starts_a_line = !is_cut;
            is_cut = line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n");
            if starts_a_line {
                let raw = String::from_utf8_lossy(&line);
                let text = if is_cut { self.redactor.cut_text(&raw) } else { self.redactor.text(raw.trim_end()) };
                lock(&self.log).add(&text);
                if kept.len() < MAX_ERRORS * LONGEST_ERROR * 2 {
                    kept.extend([&text, "\n"]);
                }
            }
            line.clear();
        }
        kept
    }
}

fn diagnostics(text: &str) -> Vec<String> {
    let text = format!("\n{text}");
    let errors = text
        .split("\nError: ")
        .skip(usize::from(text.contains("\nError: ")))
        .map(|error| error.split("\nWarning: ").next().unwrap_or("").trim());
    errors
        .filter(|error| !error.is_empty())
        .take(MAX_ERRORS)
        .map(|error| format!("{:.LONGEST_ERROR$}", error.replace("\n\n", "\n")))
        .collect()
}

/// From the diagnostic of a state that is locked.
pub fn lock_id(errors: &[String]) -> Option<String> {
    let about_the_lock = errors.iter().filter_map(|error| error.split_once("Lock Info:"));
    about_the_lock
        .flat_map(|(_, info)| info.lines())
        .find_map(|line| Some(line.trim().strip_prefix("ID:")?.trim().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_part_of_a_secret_is_logged_wherever_a_long_line_is_cut() {
        let (secret, mut redactor) = ("SÉCRÈT-WÖRD", Redactor::default());
        redactor.learn(secret);
        for before_cut in 0..=secret.len() + 4 {
            let commands = Commands {
                program: String::new(),
                folder: PathBuf::new(),
                environment: BTreeMap::new(),
                redactor: redactor.clone(),
                log: Arc::default(),
                deadline: Instant::now(),
                stop: CancellationToken::new(),
            };
            let printed = format!("{}{secret} and more\nnext\n", "x".repeat(LONGEST_LINE as usize - before_cut));
            let kept = commands.pass_on(Some(printed.as_bytes())).await;
            assert_eq!(kept.trim_start_matches('x'), "...\nnext\n");
            assert_eq!(lock(&commands.log).text, kept);
        }
    }
}
