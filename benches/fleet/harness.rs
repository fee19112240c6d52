//! Provides each benchmark with a folder and a fresh cluster, and runs programs against them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::Result;
use crate::api::Api;

pub struct Bench {
    pub folder: tempfile::TempDir,
    pub services: usize,
    pub api: Api,
    /// The benchmark's Towpath server listens at this address.
    pub address: SocketAddr,
    kubeconfig: PathBuf,
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// This is the peak of resident memory.
    pub mebibytes: f64,
    /// This counts only the process itself.
    pub processor_seconds: f64,
}

impl Bench {
    /// Creates a folder and a fresh cluster, which replaces any earlier cluster.
    pub fn new(services: usize) -> Result<Self> {
        let kubeconfig = fresh_cluster()?;
        Ok(Self {
            folder: tempfile::tempdir()?,
            services,
            api: Api::new(&kubeconfig)?,
            address: free_address()?,
            kubeconfig,
        })
    }

    pub fn renew_cluster(&mut self) -> Result<()> {
        self.kubeconfig = fresh_cluster()?;
        self.api = Api::new(&self.kubeconfig)?;
        Ok(())
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.folder.path().join(path);
        fs::create_dir_all(path.parent().ok_or("no parent")?)?;
        Ok(fs::write(path, text)?)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let program = words.next().filter(|name| *name != "towpath").unwrap_or(env!("CARGO_BIN_EXE_towpath"));
        let mut command = Command::new(program);
        command.args(words).current_dir(self.folder.path()).stdin(Stdio::null()).env("TOWPATH_TOKEN", "bench");
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.folder.path().join("kubectl"));
        command.env("TOWPATH_CACHE_DIR", self.folder.path().join("cache")).env("TOWPATH_WEBHOOK_SECRET", "bench");
        command
    }

    pub fn output(&self, line: &str) -> Result<String> {
        let output = self.command(line).output()?;
        if !output.status.success() {
            return Err(format!(
                "`{line}` ended with {}: {:.2000}",
                output.status,
                String::from_utf8_lossy(&output.stderr)
            )
            .into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Runs a command that must succeed, and returns its cost. Both `kubectl diff` and `plan --exit-code` fail if they
    /// find a change.
    pub fn run(&self, line: &str) -> Result<Cost> {
        let log = self.folder.path().join("stderr");
        let started = Instant::now();
        let mut child = Server(self.command(line).stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?);
        let mut mebibytes = 0.0;
        let mut processor_seconds = 0.0;
        loop {
            mebibytes = child.mebibytes("VmHWM").unwrap_or(mebibytes);
            processor_seconds = child.processor_seconds().unwrap_or(processor_seconds);
            match child.0.try_wait()? {
                Some(status) if status.success() => {
                    return Ok(Cost { seconds: started.elapsed().as_secs_f64(), mebibytes, processor_seconds });
                }
                Some(status) => {
                    return Err(format!("`{line}` ended with {status}: {:.2000}", fs::read_to_string(log)?).into());
                }
                None => std::thread::sleep((started.elapsed() / 200).max(Duration::from_millis(2))),
            }
        }
    }

    pub fn median(&self, runs: usize, line: &str) -> Result<Cost> {
        eprintln!("bench: {line}");
        let mut costs = (0..runs).map(|_| self.run(line)).collect::<Result<Vec<_>>>()?;
        costs.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
        Ok(costs[runs / 2])
    }

    pub fn time(&self, runs: usize, line: &str) -> Result<f64> {
        Ok(self.median(runs, line)?.seconds)
    }

    /// Waits until a command's output passes `is_done`. It polls seldom, so as not to slow down the work that it waits
    /// for.
    pub fn await_output(&self, what: &str, line: &str, is_done: impl Fn(&str) -> bool) -> Result<()> {
        self.poll(Duration::from_secs(2), what, line, is_done)
    }

    pub fn poll(&self, every: Duration, what: &str, line: &str, is_done: impl Fn(&str) -> bool) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(900);
        while !self.output(line).is_ok_and(|output| is_done(&output)) {
            if Instant::now() > deadline {
                return Err(format!("gave up waiting for {what}").into());
            }
            std::thread::sleep(every);
        }
        Ok(())
    }

    /// Lets the controllers finish after a first sync, and times the sync that records the health that they reported.
    pub fn settle(&self) -> Result<f64> {
        self.api.await_quiet()?;
        let time = self.time(1, "towpath sync --timeout 2h")?;
        self.api.await_quiet()?;
        Ok(time)
    }

    pub fn serve_command(&self, repository: &str, flags: &str) -> Command {
        let mut serve = self.command(&format!("towpath serve {repository} --listen {} --data-dir data", self.address));
        serve.args(flags.split_whitespace()).stderr(Stdio::null());
        serve
    }

    pub fn serve(&self, repository: &str, flags: &str) -> Result<Server> {
        Ok(Server(self.serve_command(repository, flags).spawn()?))
    }

    pub fn await_server(&self) -> Result<()> {
        self.await_output("the server", "towpath status", |status| {
            status.contains("(served)") && !status.contains("has not seen")
        })
    }
}

/// This owns a process, and kills it when dropped.
pub struct Server(pub Child);

impl Server {
    fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.0.id()))
            .map_err(|error| format!("this row needs Linux: {error}"))?)
    }

    /// Reads a memory figure of the process. `VmRSS` is what is resident now, and `VmHWM` is the peak.
    pub fn mebibytes(&self, field: &str) -> Result<f64> {
        let read = |line: &str| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok();
        Ok(self.read("status")?.lines().find_map(read).ok_or("the process has ended")? / 1024.0)
    }

    pub fn processor_seconds(&self) -> Result<f64> {
        Ok(self.read("stat")?.split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>()
            / 100.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Runs a command of `scripts/sandbox`, and returns the environment that it leaves.
pub fn sandbox(command: &str) -> Result<HashMap<String, String>> {
    let name = std::env::var("TOWPATH_BENCH_SANDBOX").map_err(|_| "run this with scripts/bench")?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/sandbox");
    let mut words: Vec<&str> = command.split(' ').collect();
    words.insert(1, &name);
    let print = r#"exports=$("$0" "$@") && eval "$exports" && env"#;
    let output = Command::new("bash").args(["-c", print]).arg(script).args(words).stderr(Stdio::inherit()).output()?;
    let text = String::from_utf8(output.stdout)?;
    Ok(text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect())
}

fn fresh_cluster() -> Result<PathBuf> {
    Ok(sandbox("up --no-node")?.remove("KUBECONFIG").ok_or("the sandbox did not start")?.into())
}
