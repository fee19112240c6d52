//! Runs another program under a deadline and a limit on its output.

mod identity;

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

pub use identity::{is_running, local, this_process};

use towpath_core::problem::{Problem, Result};

const MAX_OUTPUT: u64 = 64 << 20;
const MAX_ERROR_TEXT: u64 = 64 << 10;

pub struct Program {
    name: String,
    command: Command,
    input: Vec<u8>,
    deadline: Duration,
    most_memory: Option<u64>,
}

pub struct Ended {
    pub status: ExitStatus,
    pub output: Vec<u8>,
    pub errors: String,
}

impl Program {
    pub fn new(name: &str, deadline: Duration) -> Self {
        Self::of(name, Command::new(name), deadline)
    }

    /// It is found by this process's PATH, and gets none of its environment.
    pub async fn isolated(name: &'static str, deadline: Duration) -> Self {
        let find = move || {
            let folders = std::env::var_os("PATH")?;
            std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
        };
        let mut command = Command::new(crate::threads::blocking(find).await.ok().flatten().unwrap_or(name.into()));
        command.env_clear();
        Self::of(name, command, deadline)
    }

    fn of(name: &str, mut command: Command, deadline: Duration) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
        Self { name: name.to_owned(), command, input: Vec::new(), deadline, most_memory: None }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(key, value);
        self
    }

    pub fn in_folder(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Only Linux enforces it.
    pub fn with_memory(self, bytes: u64) -> Self {
        Self { most_memory: Some(bytes), ..self }
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// The standard output. A failure's message is the program's own error text, not yet redacted.
    pub async fn run(self) -> Result<Vec<u8>> {
        let (name, most_memory) = (self.name.clone(), self.most_memory);
        match self.run_to_any_end().await? {
            Ended { status, output, .. } if status.success() => Ok(output),
            Ended { status, errors, .. } if errors.is_empty() => {
                Err(Problem::new(format!("`{name}` ended with {status}"))
                    .hint("check that it runs here, and has enough memory"))
            }
            Ended { errors, .. } => match most_memory.filter(|_| is_out_of_memory(&errors)) {
                Some(most) => {
                    Err(Problem::new(format!("it needs more than the limit of {} GiB of memory", most >> 30))
                        .hint("look for a loop in a template"))
                }
                None => Err(Problem::new(errors)),
            },
        }
    }

    /// Fails only if the program cannot start, or passes a limit.
    pub async fn run_to_any_end(mut self) -> Result<Ended> {
        let name = self.name.as_str();
        let mut child = self.command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Problem::new(format!("`{name}` is not on the PATH")).hint(how_to_get(name)),
            _ => Problem::new(format!("cannot start `{name}`: {error}")).hint(how_to_get(name)),
        })?;
        let mut group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        #[cfg(target_os = "linux")]
        if let Some((child, most)) = group.0.zip(self.most_memory) {
            let limit = rustix::process::Rlimit { current: Some(most), maximum: Some(most) };
            let _ = rustix::process::prlimit(Some(child), rustix::process::Resource::Data, limit);
        }
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program may exit without reading; its exit code tells.
                let _ = stdin.write_all(&self.input).await;
            }
            Ok(())
        };
        let finish = async {
            let ((), output, errors) = tokio::try_join!(feed, read_output(stdout), read_errors(stderr))?;
            io::Result::Ok((child.wait().await?, output, errors))
        };
        let (status, output, errors) = tokio::time::timeout(self.deadline, finish)
            .await
            .map_err(|_| {
                Problem::new(format!("`{name}` did not finish within {} s", self.deadline.as_secs()))
                    .hint("look for a server that does not answer, or a loop in a template")
            })?
            .map_err(|error| Problem::new(format!("`{name}`: {error}")).hint("look for a loop in a template"))?;
        group.0 = None;
        Ok(Ended { status, output, errors: String::from_utf8_lossy(&errors).trim().to_owned() })
    }
}

/// As Go's runtime says it.
fn is_out_of_memory(errors: &str) -> bool {
    errors.lines().any(|line| line.starts_with("fatal error: ") && line.contains("memory"))
}

/// Ends the program's children too when its run is given up.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

async fn read_output(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT + 1).read_to_end(&mut output).await?;
    }
    if output.len() as u64 > MAX_OUTPUT {
        return Err(io::Error::other(format!("its output is over the limit of {} MiB", MAX_OUTPUT >> 20)));
    }
    Ok(output)
}

async fn read_errors(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_ERROR_TEXT).read_to_end(&mut text).await?;
        if tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await? > 0 {
            // The start of a secret would not be recognised, and so not masked.
            text.truncate(text.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
        }
    }
    Ok(text)
}

pub fn how_to_get(name: &str) -> String {
    let source = match name {
        "helm" => "https://helm.sh/docs/intro/install/, or `conda install -c conda-forge kubernetes-helm`",
        "kustomize" => "https://kustomize.io/, or `conda install -c conda-forge kustomize`",
        "sops" => "https://getsops.io/, or `conda install -c conda-forge go-sops`",
        "tofu" => "https://opentofu.org/docs/intro/install/, or `conda install -c conda-forge opentofu`",
        _ => "your system's packages",
    };
    format!("install {name} from {source}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Program {
        Program::new("sh", Duration::from_secs(60)).args(["-c", script])
    }

    #[tokio::test]
    async fn passes_input_through_and_reports_failures() {
        assert_eq!(shell("cat").input(vec![b'x'; 1 << 20]).run().await.unwrap().len(), 1 << 20);
        assert_eq!(shell("echo broken >&2; exit 3").run().await.unwrap_err().message, "broken");
    }

    #[tokio::test]
    async fn keeps_no_part_of_an_error_line_that_passes_the_limit() {
        let script = "{ echo broken; head -c 65525 /dev/zero | tr '\\0' ' '; echo password; } >&2; exit 1";
        assert_eq!(shell(script).run().await.unwrap_err().message, "broken");
    }

    #[tokio::test]
    async fn stops_a_program_that_hangs_or_floods() {
        let hung = Program::new("sleep", Duration::from_millis(20)).args(["600"]).run().await.unwrap_err();
        assert!(hung.message.contains("did not finish"), "{hung}");
        let flood = shell("cat /dev/zero").run().await.unwrap_err();
        assert!(flood.message.contains("limit of 64 MiB"), "{flood}");
    }
}
