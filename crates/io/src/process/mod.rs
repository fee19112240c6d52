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

const MAX_STDOUT_BYTES: u64 = 64 << 20;
const MAX_STDERR_BYTES: u64 = 64 << 10;

pub struct Program {
    name: String,
    command: Command,
    input: Vec<u8>,
    timeout: Duration,
    max_memory_bytes: Option<u64>,
}

pub struct ProgramOutput {
    pub status: ExitStatus,
    pub output: Vec<u8>,
    pub errors: String,
}

impl Program {
    pub fn new(name: &str, timeout: Duration) -> Self {
        Self::from_command(name, Command::new(name), timeout)
    }

    /// Prepares a program that is looked up in this process's PATH, but inherits none of its environment.
    pub async fn isolated(name: &'static str, timeout: Duration) -> Self {
        let find = move || {
            let folders = std::env::var_os("PATH")?;
            std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
        };
        let mut command = Command::new(crate::threads::blocking(find).await.ok().flatten().unwrap_or(name.into()));
        command.env_clear();
        Self::from_command(name, command, timeout)
    }

    fn from_command(name: &str, mut command: Command, timeout: Duration) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
        Self { name: name.to_owned(), command, input: Vec::new(), timeout, max_memory_bytes: None }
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

    /// Limits the program's memory. Only Linux enforces the limit.
    pub fn with_memory(self, bytes: u64) -> Self {
        Self { max_memory_bytes: Some(bytes), ..self }
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Runs the program and returns its standard output. If the program fails, the problem's message is the program's
    /// own error text, which has not been redacted yet.
    pub async fn run(self) -> Result<Vec<u8>> {
        let name = self.name.clone();
        let max_memory_bytes = self.max_memory_bytes;
        let ProgramOutput { status, output, errors } = self.run_allowing_failure().await?;
        if status.success() {
            return Ok(output);
        }
        if errors.is_empty() {
            return Err(Problem::new(format!("`{name}` ended with {status}"))
                .hint("check that it runs here, and has enough memory"));
        }
        if let Some(limit) = max_memory_bytes
            && is_out_of_memory(&errors)
        {
            return Err(Problem::new(format!("it needs more than the limit of {} GiB of memory", limit >> 30))
                .hint("look for a loop in a template"));
        }
        Err(Problem::new(errors))
    }

    /// Runs the program and returns its output whatever its exit status. It fails only if the program cannot start, or
    /// exceeds a limit.
    pub async fn run_allowing_failure(mut self) -> Result<ProgramOutput> {
        let name = self.name.as_str();
        let mut child = self.command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Problem::new(format!("`{name}` is not on the PATH")).hint(installation_hint(name))
            }
            _ => Problem::new(format!("cannot start `{name}`: {error}")).hint(installation_hint(name)),
        })?;
        let mut group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        #[cfg(target_os = "linux")]
        if let Some(child) = group.0
            && let Some(bytes) = self.max_memory_bytes
        {
            let limit = rustix::process::Rlimit { current: Some(bytes), maximum: Some(bytes) };
            let _ = rustix::process::prlimit(Some(child), rustix::process::Resource::Data, limit);
        }
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let write_stdin = async {
            if let Some(mut stdin) = stdin {
                // A program may exit without reading its input. Its exit status then says whether it failed.
                let _ = stdin.write_all(&self.input).await;
            }
            Ok(())
        };
        let finish = async {
            let ((), output, errors) = tokio::try_join!(write_stdin, read_stdout(stdout), read_stderr(stderr))?;
            io::Result::Ok((child.wait().await?, output, errors))
        };
        let (status, output, errors) = tokio::time::timeout(self.timeout, finish)
            .await
            .map_err(|_| {
                Problem::new(format!("`{name}` did not finish within {} s", self.timeout.as_secs()))
                    .hint("look for a server that does not answer, or a loop in a template")
            })?
            .map_err(|error| Problem::new(format!("`{name}`: {error}")).hint("look for a loop in a template"))?;
        group.0 = None;
        Ok(ProgramOutput { status, output, errors: String::from_utf8_lossy(&errors).trim().to_owned() })
    }
}

/// Recognises the message with which Go's runtime reports that it ran out of memory.
fn is_out_of_memory(errors: &str) -> bool {
    errors.lines().any(|line| line.starts_with("fatal error: ") && line.contains("memory"))
}

/// Kills the program and its children when dropped, which happens when a run is cancelled or times out.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

async fn read_stdout(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_STDOUT_BYTES + 1).read_to_end(&mut output).await?;
    }
    if output.len() as u64 > MAX_STDOUT_BYTES {
        return Err(io::Error::other(format!("its output is over the limit of {} MiB", MAX_STDOUT_BYTES >> 20)));
    }
    Ok(output)
}

async fn read_stderr(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_STDERR_BYTES).read_to_end(&mut text).await?;
        if tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await? > 0 {
            // The last line is dropped. It may end in the start of a secret, which would not be recognised and masked.
            text.truncate(text.iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
        }
    }
    Ok(text)
}

/// Returns a hint that says where to install a missing program from.
pub fn installation_hint(name: &str) -> String {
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
