//! Carries out the workflow of one container or Job. It writes the config files, waits for the dependencies, and runs
//! the pre commands, the daemon or the job, and the post commands.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::api::Api;
use super::processes::Processes;
use super::{Result, dependencies, files, log, restart_state};
use crate::workflow::{Command, Dependency, WAITING, Workflow, key, variable};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A daemon gets this long before its post commands run, if no port tells when it is up.
const POST_COMMAND_DELAY: Duration = Duration::from_secs(1);
/// The wait for a daemon's port is limited, because a post command may be what opens the port.
const PORT_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a workflow goes no further.
enum Exit {
    Code(u8),
    Error(String),
}

impl From<String> for Exit {
    fn from(error: String) -> Self {
        Self::Error(error)
    }
}

type StepResult = Result<(), Exit>;

/// Returns the file whose existence tells the startup probe that the container's post commands have succeeded.
fn started_marker(name: &str, state_folder: &Path) -> PathBuf {
    state_folder.join(key("started", name))
}

pub fn has_started(name: &str, state_folder: &Path) -> Result<()> {
    if !started_marker(name, state_folder).exists() {
        return Err("it has not started yet; its log says why".to_owned());
    }
    Ok(())
}

pub fn run(name: &str, config: &Path, state_folder: &Path) -> Result<u8> {
    let marker = started_marker(name, state_folder);
    // The folder outlasts a restart of the container.
    let _ = fs::remove_file(&marker);
    let processes = Processes::new()?;
    let config = restart_state::config(name, config, state_folder);
    let mut runner = Runner { processes, config: &config, state_folder };
    match runner.run_workflow(name, &marker) {
        Ok(()) => Ok(0),
        Err(Exit::Code(code)) => Ok(code),
        Err(Exit::Error(error)) => Err(error),
    }
}

struct Runner<'a> {
    config: &'a Path,
    state_folder: &'a Path,
    processes: Processes,
}

impl Runner<'_> {
    fn run_workflow(&mut self, name: &str, marker: &Path) -> StepResult {
        let config = self.config;
        let read = || files::read_json::<Workflow>(config, &key("workflow", name));
        // A Job must not run, or record as done, another revision than its own. The node's copy of the ConfigMap may be
        // out of date.
        if let Ok(revision) = std::env::var(variable::REVISION) {
            let is_outdated = |found: Workflow| found.job.is_some() && found.revision != revision;
            self.wait_until(|| Ok(is_outdated(read()?).then(|| "its workflow to reach the node".to_owned())))?;
        }
        let workflow = read()?;
        match (&workflow.job, &workflow.daemon) {
            (Some(job), _) => self.run_job(&workflow, job),
            (_, Some(daemon)) => self.run_daemon(&workflow, daemon, marker),
            _ => Err(format!("the workflow of {name} has neither a daemon nor a job; sync the service again").into()),
        }
    }

    fn prepare(&mut self, workflow: &Workflow) -> StepResult {
        files::render_all(workflow, self.config)?;
        self.wait_for_dependencies(&workflow.dependencies)?;
        self.run_commands(&workflow.pre)
    }

    fn run_job(&mut self, workflow: &Workflow, job: &Command) -> StepResult {
        let api = Api::new()?;
        let waiting_for_record = |error: String| format!("its record ({error})");
        let mut is_done = false;
        self.wait_until(|| match dependencies::is_done(&api, workflow) {
            Ok(answer) => {
                is_done = answer;
                Ok(None)
            }
            Err(error) => Ok(Some(waiting_for_record(error))),
        })?;
        if is_done {
            log(format_args!("{} has already succeeded with these inputs", job.name));
            return Ok(());
        }
        self.prepare(workflow)?;
        self.run_command(job)?;
        // The first try is made even after a signal, because without the record the command would run a second time.
        if dependencies::record_done(&api, workflow).is_err() {
            self.wait_until(|| Ok(dependencies::record_done(&api, workflow).err().map(waiting_for_record)))?;
        }
        log(format_args!("{} has succeeded", job.name));
        Ok(())
    }

    fn run_daemon(&mut self, workflow: &Workflow, daemon: &Command, marker: &Path) -> StepResult {
        self.prepare(workflow)?;
        self.exit_if_stopped()?;
        log(format_args!("starting {}", workflow.name));
        let id = self.processes.start(daemon, self.config, true)?;
        let started = self.run_post_commands(workflow).and_then(|()| {
            fs::write(marker, "").map_err(|error| {
                format!("cannot write {}: {error}; let the image's user write there", marker.display()).into()
            })
        });
        if started.is_err() && self.processes.stop_code.is_none() && self.processes.code(id).is_none() {
            self.stop_daemon();
            return started;
        }
        let code = self.processes.wait_for(id)?;
        let _ = fs::remove_file(marker);
        log(format_args!("{} ended with exit code {code}", workflow.name));
        Err(Exit::Code(code))
    }

    fn stop_daemon(&mut self) {
        self.processes.handle(Signal::SIGTERM);
        self.processes.stop_code = None;
        self.processes.pause(STOP_TIMEOUT);
    }

    fn run_post_commands(&mut self, workflow: &Workflow) -> StepResult {
        if workflow.post.is_empty() {
            return Ok(());
        }
        match workflow.port {
            None => self.processes.pause(POST_COMMAND_DELAY),
            Some(port) => {
                let deadline = Instant::now() + PORT_TIMEOUT;
                self.wait_until(|| {
                    if listens(port) || Instant::now() >= deadline {
                        return Ok(None);
                    }
                    Ok(Some(format!("its port {port}")))
                })?;
            }
        }
        self.run_commands(&workflow.post)
    }

    fn run_commands(&mut self, commands: &[Command]) -> StepResult {
        for command in commands {
            self.run_command(command)?;
        }
        Ok(())
    }

    fn run_command(&mut self, command: &Command) -> StepResult {
        self.wait_for_dependencies(&command.dependencies)?;
        self.exit_if_stopped()?;
        log(format_args!("running {}", command.name));
        let id = self.processes.start(command, self.config, false)?;
        match self.processes.wait_for(id)? {
            0 => Ok(()),
            code => {
                if self.processes.code(id).is_some() {
                    log(format_args!("{} failed with exit code {code}", command.name));
                }
                Err(Exit::Code(code))
            }
        }
    }

    /// Ends the workflow if a signal has asked for that meanwhile, or the daemon has ended.
    fn exit_if_stopped(&mut self) -> StepResult {
        self.processes.pause(Duration::ZERO);
        match self.processes.daemon_code().or(self.processes.stop_code) {
            Some(code) => Err(Exit::Code(code)),
            None => Ok(()),
        }
    }

    fn wait_for_dependencies(&mut self, dependencies: &[Dependency]) -> StepResult {
        let state_folder = self.state_folder;
        let mut unmet: Vec<&Dependency> =
            dependencies.iter().filter(|one| !restart_state::was_met(one, state_folder)).collect();
        if unmet.is_empty() {
            return Ok(());
        }
        let api = Api::new()?;
        self.wait_until(|| {
            // After one request fails, no more are sent in this round, so that a signal waits for one timeout at most.
            let mut failure: Option<String> = None;
            unmet.retain(|dependency| {
                if failure.is_some() {
                    return true;
                }
                match dependencies::is_met(&api, dependency) {
                    Ok(true) => {
                        restart_state::record_met(dependency, state_folder);
                        false
                    }
                    Ok(false) => true,
                    Err(error) => {
                        failure = Some(error);
                        true
                    }
                }
            });
            if unmet.is_empty() {
                return Ok(None);
            }
            let names = unmet.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            Ok(Some(match failure {
                Some(failure) => format!("{names} ({failure})"),
                None => names,
            }))
        })
    }

    /// Polls until `find_missing` returns `None`. Each new answer goes to the log, where `towpath status` finds it.
    fn wait_until(&mut self, mut find_missing: impl FnMut() -> Result<Option<String>>) -> StepResult {
        let mut last_logged = String::new();
        let mut interval = MIN_POLL_INTERVAL;
        while let Some(missing) = find_missing()? {
            if missing != last_logged {
                log(format_args!("{WAITING}{missing}"));
                last_logged = missing;
                interval = MIN_POLL_INTERVAL;
            }
            self.processes.pause(interval);
            self.exit_if_stopped()?;
            interval = MAX_POLL_INTERVAL.min(interval * 3 / 2);
        }
        Ok(())
    }
}

fn listens(port: u16) -> bool {
    let own = std::env::var(variable::POD_ADDRESS).ok().and_then(|address| address.parse::<IpAddr>().ok());
    TcpStream::connect_timeout(&(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into(), MIN_POLL_INTERVAL).is_ok()
}
