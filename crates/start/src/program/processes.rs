//! Does the duties of a container's first process: it starts children, forwards signals, and reaps whatever ends.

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

const FORWARDED_SIGNALS: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

struct Child {
    /// This is the script, if the child is a shell that sets no trap. Such a shell would take a signal and not forward
    /// it.
    script_without_trap: Option<String>,
    is_daemon: bool,
    /// These processes ran under that shell when it was told to stop. The child counts as ended only once they have
    /// ended.
    orphans: Vec<Pid>,
    code: Option<u8>,
}

pub struct Processes {
    signals: Receiver<Signal>,
    children: BTreeMap<Pid, Child>,
    /// Once a signal has asked to stop, this is the exit code of a process that the signal kills.
    pub stop_code: Option<u8>,
}

fn exit_code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

impl Processes {
    pub fn new() -> Result<Self> {
        let awaited: SigSet = FORWARDED_SIGNALS.into_iter().chain([Signal::SIGCHLD]).collect();
        // If the Pod shares its process namespace, this is not process 1, and orphans would otherwise go to another
        // process.
        let prepared = awaited.thread_block().and_then(|()| nix::sys::prctl::set_child_subreaper(true));
        prepared.map_err(|error| format!("cannot take charge of signals and orphans: {error}"))?;
        let (sender, signals) = mpsc::channel();
        let relay = move || while awaited.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {};
        std::thread::Builder::new().spawn(relay).map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { signals, children: BTreeMap::new(), stop_code: None })
    }

    pub fn start(&mut self, command: &Command, config: &Path, is_daemon: bool) -> Result<Pid> {
        let mut process = std::process::Command::new("/proc/self/exe");
        process.args(["as", command.user.as_deref().unwrap_or("")]);
        let words = command_line::words(&command.command, config)
            .map_err(|error| format!("cannot start {}: {error}", command.name))?;
        process.args(&words);
        let script_without_trap = match &words[..] {
            [program, flag, script] if program == SHELL && flag == "-c" && !sets_trap(script) => Some(script.clone()),
            _ => None,
        };
        let started = process.spawn().map_err(|error| format!("cannot start {}: {error}", command.name))?;
        let id = Pid::from_raw(started.id().cast_signed());
        self.children.insert(id, Child { script_without_trap, is_daemon, orphans: Vec::new(), code: None });
        Ok(id)
    }

    pub fn code(&self, id: Pid) -> Option<u8> {
        let child = self.children.get(&id)?;
        if child.orphans.is_empty() { child.code } else { None }
    }

    /// Handles signals for `duration`. It returns early once a signal asks to stop, or the daemon has ended.
    pub fn pause(&mut self, duration: Duration) {
        let end = Instant::now() + duration;
        while self.stop_code.is_none()
            && self.daemon_code().is_none()
            && let Ok(signal) = self.signals.recv_timeout(end.saturating_duration_since(Instant::now()))
        {
            self.handle(signal);
        }
    }

    pub fn daemon_code(&self) -> Option<u8> {
        self.children.iter().find(|(_, child)| child.is_daemon).and_then(|(id, _)| self.code(*id))
    }

    /// Waits for a child and returns its exit code, or the daemon's if the daemon ends first.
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
        if is_stop && self.stop_code.is_none() {
            self.stop_code = Some(exit_code_of(signal));
        }
        for (id, child) in &mut self.children {
            // A request to reload is only for the daemon. It would kill a pre or post command.
            if is_stop || child.is_daemon {
                child.forward(*id, signal, is_stop);
            }
        }
    }

    fn reap(&mut self) {
        loop {
            let (id, code) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(id, code)) => (id, code as u8),
                Ok(WaitStatus::Signaled(id, signal, _)) => (id, exit_code_of(signal)),
                _ => break,
            };
            // Process ids are reused, so an id counts only while it is still awaited.
            for (child_id, child) in &mut self.children {
                // Only a daemon takes its exit code from its shell's orphans. Any other script was cut short, however well
                // its current step ended.
                if (child.is_daemon && child.orphans.contains(&id)) || (*child_id == id && child.code.is_none()) {
                    child.code = Some(code);
                }
                child.orphans.retain(|orphan| *orphan != id);
            }
        }
        // The shell may have reaped one of its children itself, just before it ended.
        for child in self.children.values_mut() {
            child.orphans.retain(|orphan| kill(*orphan, None).is_ok());
        }
    }
}

/// False once the shell has replaced itself with its last command.
impl Child {
    /// Sends a signal to this child, or to the processes under it if it is a shell that would not forward the signal.
    /// Errors are ignored, since any of these processes may have ended already.
    fn forward(&mut self, id: Pid, signal: Signal, is_stop: bool) {
        let is_running = self.code.is_none();
        let is_shell = is_running && self.script_without_trap.as_ref().is_some_and(|script| runs_script(id, script));
        let mut descendants = if is_shell { children_of(id) } else { self.orphans.clone() };
        // In `daemon | cat`, a request to reload would kill `cat`, and the daemon with it.
        if !is_stop && descendants.iter().any(|id| handles_signal(*id, signal)) {
            descendants.retain(|id| handles_signal(*id, signal));
        }
        if is_shell && is_stop {
            // The shell is stopped first, so that it starts nothing more and leaves its children to this process.
            let _ = kill(id, Signal::SIGTERM);
            self.orphans.clone_from(&descendants);
        } else if is_running && !is_shell {
            let _ = kill(id, signal);
        }
        for descendant in descendants {
            let _ = kill(descendant, signal);
        }
    }
}

fn sets_trap(script: &str) -> bool {
    script.split(|c: char| !c.is_alphanumeric()).any(|word| word == "trap")
}

/// Returns whether the process is still the shell. A shell may replace itself with its script's last command.
fn runs_script(id: Pid, script: &str) -> bool {
    fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| line == format!("{SHELL}\0-c\0{script}\0").as_bytes())
}

/// Returns whether the process has a handler for the signal, or blocks the signal in order to wait for it.
fn handles_signal(id: Pid, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    let masks = status.lines().filter_map(|line| line.strip_prefix("SigCgt:").or_else(|| line.strip_prefix("SigBlk:")));
    let bit = 1_u64 << (signal as u8 - 1);
    masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).any(|mask| mask & bit != 0)
}

fn children_of(parent: Pid) -> Vec<Pid> {
    let child = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(entry.path().join("stat")).ok()?;
        // After the program's name in brackets come the state and the parent's id.
        let parent_id = status.rsplit_once(") ")?.1.split(' ').nth(1)?;
        (parent_id == parent.to_string()).then(|| Pid::from_raw(id))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
