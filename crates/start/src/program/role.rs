//! Carries out one workflow: files, dependencies, pre commands, the daemon or the job, and post commands.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::api::Api;
use super::processes::Processes;
use super::{Result, dependencies, files, kept, log};
use crate::workflow::{Command, Dependency, WAITING, Workflow, key, variable};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// What a daemon gets before its post commands, if no port tells when it is up.
const HEAD_START: Duration = Duration::from_secs(1);
/// A post command may be what opens the port.
const LONGEST_WAIT_FOR_PORT: Duration = Duration::from_secs(10);
const LONGEST_WAIT_FOR_END: Duration = Duration::from_secs(30);

/// Why a workflow goes no further.
enum End {
    Code(u8),
    Error(String),
}

impl From<String> for End {
    fn from(error: String) -> Self {
        Self::Error(error)
    }
}

type Flow = Result<(), End>;

fn note_of(name: &str, notes: &Path) -> PathBuf {
    notes.join(key("started", name))
}

pub fn has_started(name: &str, notes: &Path) -> Result<()> {
    note_of(name, notes).exists().then_some(()).ok_or_else(|| "it has not started yet; its log says why".to_owned())
}

pub fn run(name: &str, config: &Path, notes: &Path) -> Result<u8> {
    let note = note_of(name, notes);
    // The folder outlasts a restart of the container.
    let _ = fs::remove_file(&note);
    let (processes, config) = (Processes::new()?, kept::config(name, config, notes));
    match (Role { processes, config: &config, notes }).carry_out(name, &note) {
        Ok(()) => Ok(0),
        Err(End::Code(code)) => Ok(code),
        Err(End::Error(error)) => Err(error),
    }
}

struct Role<'a> {
    config: &'a Path,
    notes: &'a Path,
    processes: Processes,
}

impl Role<'_> {
    fn carry_out(&mut self, name: &str, note: &Path) -> Flow {
        let config = self.config;
        let read = || files::read_json::<Workflow>(config, &key("workflow", name));
        // A Job must not run, or vouch for, another revision than its own, and the node's copy may be behind.
        if let Ok(revision) = std::env::var(variable::REVISION) {
            let is_behind = |found: Workflow| found.job.is_some() && found.revision != revision;
            self.wait_until(|| Ok(is_behind(read()?).then(|| "its workflow to reach the node".to_owned())))?;
        }
        let workflow = read()?;
        match (&workflow.job, &workflow.daemon) {
            (Some(job), _) => self.run_job(&workflow, job),
            (_, Some(daemon)) => self.run_daemon(&workflow, daemon, note),
            _ => Err(format!("the workflow of {name} has neither a daemon nor a job; sync the service again").into()),
        }
    }

    fn prepare(&mut self, workflow: &Workflow) -> Flow {
        files::render_all(workflow, self.config)?;
        self.await_all(&workflow.dependencies)?;
        workflow.pre.iter().try_for_each(|command| self.run_to_its_end(command))
    }

    fn run_job(&mut self, workflow: &Workflow, job: &Command) -> Flow {
        let (api, mut is_done) = (Api::new()?, false);
        let unless_answered = |answer: Result<()>| Ok(answer.err().map(|error| format!("its record ({error})")));
        self.wait_until(|| unless_answered(dependencies::is_done(&api, workflow).map(|found| is_done = found)))?;
        if is_done {
            log(format_args!("{} has already succeeded with these inputs", job.name));
            return Ok(());
        }
        self.prepare(workflow)?;
        self.run_to_its_end(job)?;
        // Tried even after a signal: without the record, the command would run a second time.
        if dependencies::note_done(&api, workflow).is_err() {
            self.wait_until(|| unless_answered(dependencies::note_done(&api, workflow)))?;
        }
        log(format_args!("{} has succeeded", job.name));
        Ok(())
    }

    fn run_daemon(&mut self, workflow: &Workflow, daemon: &Command, note: &Path) -> Flow {
        self.prepare(workflow)?;
        self.go_on()?;
        log(format_args!("starting {}", workflow.name));
        let id = self.processes.start(daemon, self.config, true)?;
        let started = self.run_post_commands(workflow).and_then(|()| {
            fs::write(note, "").map_err(|error| {
                format!("cannot write {}: {error}; let the image's user write there", note.display()).into()
            })
        });
        if started.is_err() && self.processes.stop.is_none() && self.processes.code(id).is_none() {
            self.stop_daemon();
            return started;
        }
        let code = self.processes.wait_for(id)?;
        let _ = fs::remove_file(note);
        log(format_args!("{} ended with exit code {code}", workflow.name));
        Err(End::Code(code))
    }

    fn stop_daemon(&mut self) {
        self.processes.handle(Signal::SIGTERM);
        self.processes.stop = None;
        self.processes.pause(LONGEST_WAIT_FOR_END);
    }

    fn run_post_commands(&mut self, workflow: &Workflow) -> Flow {
        match workflow.port {
            _ if workflow.post.is_empty() => {}
            None => self.processes.pause(HEAD_START),
            Some(port) => {
                let end = Instant::now() + LONGEST_WAIT_FOR_PORT;
                self.wait_until(|| Ok((!listens(port) && Instant::now() < end).then(|| format!("its port {port}"))))?;
            }
        }
        workflow.post.iter().try_for_each(|command| self.run_to_its_end(command))
    }

    fn run_to_its_end(&mut self, command: &Command) -> Flow {
        self.await_all(&command.dependencies)?;
        self.go_on()?;
        log(format_args!("running {}", command.name));
        let id = self.processes.start(command, self.config, false)?;
        match self.processes.wait_for(id)? {
            0 => Ok(()),
            code => {
                if self.processes.code(id).is_some() {
                    log(format_args!("{} failed with exit code {code}", command.name));
                }
                Err(End::Code(code))
            }
        }
    }

    /// Ends the workflow if a signal has asked for that meanwhile, or the daemon has ended.
    fn go_on(&mut self) -> Flow {
        self.processes.pause(Duration::ZERO);
        self.processes.daemon_code().or(self.processes.stop).map_or(Ok(()), |code| Err(End::Code(code)))
    }

    fn await_all(&mut self, dependencies: &[Dependency]) -> Flow {
        let notes = self.notes;
        let mut unmet: Vec<&Dependency> = dependencies.iter().filter(|one| !kept::was_met(one, notes)).collect();
        if unmet.is_empty() {
            return Ok(());
        }
        let api = Api::new()?;
        self.wait_until(|| {
            // After one failure the others are not asked about, so that a signal waits for one deadline at most.
            let mut trouble: Option<String> = None;
            unmet.retain(|dependency| {
                let is_met = trouble.is_none()
                    && dependencies::is_met(&api, dependency).map_err(|error| trouble = Some(error)).unwrap_or(false);
                if is_met {
                    kept::note_met(dependency, notes);
                }
                !is_met
            });
            let names = unmet.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            Ok((!unmet.is_empty()).then(|| trouble.map_or(names.clone(), |trouble| format!("{names} ({trouble})"))))
        })
    }

    /// `lacking` tells what is still missing. Each new answer goes to the log, where `towpath status` finds it.
    fn wait_until(&mut self, mut lacking: impl FnMut() -> Result<Option<String>>) -> Flow {
        let (mut said, mut pause) = (String::new(), FIRST_PAUSE);
        while let Some(what) = lacking()? {
            if what != said {
                log(format_args!("{WAITING}{what}"));
                (said, pause) = (what, FIRST_PAUSE);
            }
            self.processes.pause(pause);
            self.go_on()?;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
        Ok(())
    }
}

fn listens(port: u16) -> bool {
    let own = std::env::var(variable::POD_ADDRESS).ok().and_then(|address| address.parse::<IpAddr>().ok());
    TcpStream::connect_timeout(&(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into(), FIRST_PAUSE).is_ok()
}
