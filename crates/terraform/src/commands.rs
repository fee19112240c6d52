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
use towpath_io::process::installation_hint;
use towpath_io::threads::lock;

/// How long an interrupted Terraform gets to finish what it is doing, write its state and release its lock.
pub const GRACE_PERIOD: Duration = Duration::from_secs(120);
const MAX_LINE_BYTES: u64 = 64 << 10;
const MAX_JSON_BYTES: u64 = 256 << 20;
const MAX_ERRORS: usize = 10;
const MAX_ERROR_LENGTH: usize = 4000;

/// Terraform's diagnostics, each whole.
pub struct Errors(pub Vec<String>);

impl From<Problem> for Errors {
    fn from(problem: Problem) -> Self {
        Self(vec![problem.to_string()])
    }
}

struct Success {
    /// Whether `-detailed-exitcode` reported changes.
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
    pub fn log_line(&self, line: &str) {
        lock(&self.log).add(&self.redactor.text(line));
    }

    pub async fn run(&self, arguments: &[&str]) -> Result<(), Errors> {
        self.log_line(&format!("$ {} {}", self.program, arguments.first().unwrap_or(&"")));
        self.execute(arguments, false).await.map(drop)
    }

    /// Returns whether the plan has changes. Its text is not logged, since only its JSON tells which values are secret.
    pub async fn plan(&self, arguments: &[&str]) -> Result<bool, Errors> {
        self.log_line(&format!("$ {} {}", self.program, arguments.first().unwrap_or(&"")));
        Ok(self.execute(arguments, true).await?.has_changes)
    }

    /// Runs a command that prints JSON, and returns that. The output holds secrets, so it is not logged.
    pub async fn read(&self, arguments: &[&str]) -> Result<Value, Errors> {
        let output = self.execute(arguments, true).await?.data;
        let not_json = |_| {
            let problem = Problem::new(format!("`{} {}` printed no JSON", self.program, arguments.join(" ")));
            problem.hint("check that --terraform-program names OpenTofu or Terraform itself").into()
        };
        if output.trim_ascii().is_empty() { Ok(Value::Null) } else { serde_json::from_slice(&output).map_err(not_json) }
    }

    async fn execute(&self, arguments: &[&str], is_data: bool) -> Result<Success, Errors> {
        let mut command = Command::new(&self.program);
        // The module gets none of Towpath's own credentials.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("TOWPATH_") {
                command.env_remove(name);
            }
        }
        command.args(arguments).current_dir(&self.folder).envs(&self.environment).kill_on_drop(true);
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| {
            Problem::new(format!("cannot start `{}`: {error}", self.program)).hint(installation_hint(&self.program))
        })?;
        let id = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let output = async {
            let mut data = Vec::new();
            match stdout {
                Some(stdout) if is_data => {
                    // A failed read leaves incomplete JSON, which the caller reports.
                    let _ = stdout.take(MAX_JSON_BYTES).read_to_end(&mut data).await;
                }
                stdout => {
                    self.log_lines(stdout).await;
                }
            }
            data
        };
        let interrupt = async {
            let why = tokio::select! {
                () = self.stop.cancelled() => "it was interrupted",
                () = tokio::time::sleep_until(self.deadline) => "it passed its `timeout`",
            };
            self.log_line(&format!("Stopping, since {why}."));
            if let Some(id) = id {
                let _ = kill_process(id, Signal::INT);
            }
            tokio::time::sleep(GRACE_PERIOD).await;
        };
        let ended = tokio::select! {
            ended = async { tokio::join!(child.wait(), output, self.log_lines(stderr)) } => Some(ended),
            () = interrupt => None,
        };
        let Some((status, data, stderr_text)) = ended else {
            let problem = Problem::new(format!("`{}` did not stop, and was killed", self.program));
            return Err(problem.hint("look for resources that it made and did not record").into());
        };
        let mut errors = diagnostics(&stderr_text);
        match status.as_ref().ok().and_then(|status| status.code()) {
            Some(0) => return Ok(Success { has_changes: false, data }),
            Some(2) if arguments.contains(&"-detailed-exitcode") && !stderr_text.contains("Error: ") => {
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
    async fn log_lines(&self, pipe: Option<impl AsyncRead + Unpin>) -> String {
        let Some(pipe) = pipe else { return String::new() };
        let mut reader = BufReader::new(pipe);
        let mut kept = String::new();
        let mut line = Vec::new();
        let mut is_cut = false;
        while (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
            let starts_a_line = !is_cut;
            is_cut = line.len() as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n");
            if starts_a_line {
                let raw = String::from_utf8_lossy(&line);
                let text = if is_cut { self.redactor.cut_text(&raw) } else { self.redactor.text(raw.trim_end()) };
                lock(&self.log).add(&text);
                if kept.len() < MAX_ERRORS * MAX_ERROR_LENGTH * 2 {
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
        .map(|error| format!("{:.MAX_ERROR_LENGTH$}", error.replace("\n\n", "\n")))
        .collect()
}

/// Returns the lock's id from Terraform's diagnostic about a locked state.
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
        let secret = "SÉCRÈT-WÖRD";
        let mut redactor = Redactor::default();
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
            let printed = format!("{}{secret} and more\nnext\n", "x".repeat(MAX_LINE_BYTES as usize - before_cut));
            let kept = commands.log_lines(Some(printed.as_bytes())).await;
            assert_eq!(kept.trim_start_matches('x'), "...\nnext\n");
            assert_eq!(lock(&commands.log).text, kept);
        }
    }
}
