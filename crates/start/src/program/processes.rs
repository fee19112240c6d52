//! The duties of a first process: starting children, passing signals on, and reaping whatever ends.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::Result;
use super::command_line::{self, SHELL};
use crate::workflow::Command;

const PASSED_ON: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

struct Child {
    /// The script, if it is a shell's and sets no trap. Such a shell would take a signal, and pass none on.
    deaf_script: Option<String>,
    is_daemon: bool,
    /// What ran under that shell when it was told to stop. The child has ended only once these have.
    heirs: Vec<Pid>,
    code: Option<u8>,
}

pub struct Processes {
    signals: Receiver<Signal>,
    children: BTreeMap<Pid, Child>,
    /// Set once a signal has asked for the end, to the exit code of a process that this signal kills.
    pub stop: Option<u8>,
}

fn code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

impl Processes {
    pub fn new() -> Result<Self> {
        let awaited: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        // Where the Pod shares its processes, this is not the first, and orphans would go elsewhere.
        let prepared = awaited.thread_block().and_then(|()| nix::sys::prctl::set_child_subreaper(true));
        prepared.map_err(|error| format!("cannot take charge of signals and orphans: {error}"))?;
        let (sender, signals) = mpsc::channel();
        let relay = move || while awaited.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {};
        std::thread::Builder::new().spawn(relay).map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { signals, children: BTreeMap::new(), stop: None })
    }

    pub fn start(&mut self, command: &Command, config: &Path, is_daemon: bool) -> Result<Pid> {
        let mut process = std::process::Command::new("/proc/self/exe");
        process.args(["as", command.user.as_deref().unwrap_or("")]);
        let words = command_line::words(&command.command, config)
            .map_err(|error| format!("cannot start {}: {error}", command.name))?;
        process.args(&words);
        let script = words.get(2).filter(|_| words.len() == 3 && words[..2] == [SHELL, "-c"]);
        let sets_trap = |script: &&String| script.split(|c: char| !c.is_alphanumeric()).any(|word| word == "trap");
        let deaf_script = script.filter(|script| !sets_trap(script)).cloned();
        let started = process.spawn().map_err(|error| format!("cannot start {}: {error}", command.name))?;
        let id = Pid::from_raw(started.id().cast_signed());
        self.children.insert(id, Child { deaf_script, is_daemon, heirs: Vec::new(), code: None });
        Ok(id)
    }

    pub fn code(&self, id: Pid) -> Option<u8> {
        self.children.get(&id).filter(|child| child.heirs.is_empty())?.code
    }

    /// Returns early once a signal asks for the end, or the daemon has ended.
    pub fn pause(&mut self, duration: Duration) {
        let end = Instant::now() + duration;
        while self.stop.is_none()
            && self.daemon_code().is_none()
            && let Ok(signal) = self.signals.recv_timeout(end.saturating_duration_since(Instant::now()))
        {
            self.handle(signal);
        }
    }

    pub fn daemon_code(&self) -> Option<u8> {
        self.children.iter().find(|(_, child)| child.is_daemon).and_then(|(id, _)| self.code(*id))
    }

    /// The child's code, or the daemon's if that ends first.
    pub fn wait_for(&mut self, id: Pid) -> Result<u8> {
        loop {
            if let Some(code) = self.daemon_code().or(self.code(id)) {
                return Ok(code);
            }
            let signal = self.signals.recv().map_err(|_| "cannot wait for signals any more")?;
            self.handle(signal);
        }
    }

    pub fn handle(&mut self, signal: Signal) {
        if signal == Signal::SIGCHLD {
            return self.reap();
        }
        let is_stop = matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT);
        self.stop = self.stop.or(is_stop.then(|| code_of(signal)));
        // A request to reload is not for a pre or post command, which it would kill.
        for (id, child) in self.children.iter_mut().filter(|(_, child)| is_stop || child.is_daemon) {
            let is_running = child.code.is_none();
            let is_shell = is_running && child.deaf_script.as_ref().is_some_and(|script| runs_script(*id, script));
            let mut under = if is_shell { children_of(*id) } else { child.heirs.clone() };
            // In `daemon | cat`, a request to reload would kill `cat`, and the daemon with it.
            if !is_stop && under.iter().any(|id| expects(*id, signal)) {
                under.retain(|id| expects(*id, signal));
            }
            // The shell goes first, and without delay, so that it starts nothing more and leaves its children to us.
            match is_shell {
                true if is_stop => (_, child.heirs) = (kill(*id, Signal::SIGTERM), under.clone()),
                false if is_running => _ = kill(*id, signal),
                _ => {}
            }
            under.into_iter().for_each(|id| _ = kill(id, signal));
        }
    }

    fn reap(&mut self) {
        loop {
            let (id, code) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(id, code)) => (id, code as u8),
                Ok(WaitStatus::Signaled(id, signal, _)) => (id, code_of(signal)),
                _ => break,
            };
            // Ids come round again, so only what is still awaited counts.
            for (own, child) in &mut self.children {
                // Any other script was cut short, however well its present step ended.
                if (child.is_daemon && child.heirs.contains(&id)) || (*own == id && child.code.is_none()) {
                    child.code = Some(code);
                }
                child.heirs.retain(|heir| *heir != id);
            }
        }
        // The shell may have reaped one itself, just before its own end.
        self.children.values_mut().for_each(|child| child.heirs.retain(|heir| kill(*heir, None).is_ok()));
    }
}

/// False once the shell has replaced itself with its last command.
fn runs_script(id: Pid, script: &str) -> bool {
    fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| line == format!("{SHELL}\0-c\0{script}\0").as_bytes())
}

/// Whether it has a handler for the signal, or blocks it, as one does that waits for it.
fn expects(id: Pid, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    let masks = status.lines().filter_map(|line| line.strip_prefix("SigCgt:").or_else(|| line.strip_prefix("SigBlk:")));
    let bit = 1_u64 << (signal as u8 - 1);
    masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).any(|mask| mask & bit != 0)
}

fn children_of(parent: Pid) -> Vec<Pid> {
    let child = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(entry.path().join("stat")).ok()?;
        (status.rsplit_once(") ")?.1.split(' ').nth(1)? == parent.to_string()).then(|| Pid::from_raw(id))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
