//! Runs a target's scripts one after another, and hands signals on to all that they have started.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::select_all;
use rustix::process::{Pid, Signal, getpgrp, getpid, kill_process_group};
use tokio::process::Command;
use tokio::signal::unix::SignalKind;

use super::folders::Workspace;
use crate::cli::output::{DIM, paint};
use crate::cli::{Exit, listen, output};
use towpath_core::problem::{Problem, Result};

const FORWARDED_SIGNALS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

pub struct Scripts {
    pub workspace: Arc<Workspace>,
    chart_name: String,
    kubeconfig: Option<PathBuf>,
    listeners: Vec<tokio::signal::unix::Signal>,
    pub is_interrupted: bool,
}

impl Scripts {
    pub fn new(workspace: Arc<Workspace>, chart_name: String, kubeconfig: Option<PathBuf>) -> Result<Self> {
        let listeners =
            FORWARDED_SIGNALS.iter().map(|kind| listen(SignalKind::from_raw(kind.as_raw()))).collect::<Result<_>>()?;
        let kubeconfig = kubeconfig.and_then(|path| std::path::absolute(path).ok());
        Ok(Self { workspace, chart_name, kubeconfig, listeners, is_interrupted: false })
    }

    /// Runs the scripts in order. Stops at the first that fails, and returns its name and exit code.
    pub async fn run(&mut self, scripts: &[String]) -> Result<Option<(String, Exit)>> {
        for script in scripts {
            output::stderr_line(paint(DIM, format!("== {script}")));
            let failed = |error: io::Error| match error.kind() {
                io::ErrorKind::NotFound => Problem::new(format!("cannot run {script}: its interpreter is missing"))
                    .hint("install what its `#!` line names"),
                _ => Problem::new(format!("cannot run {script}: {error}"))
                    .hint("give it a `#!` line, and let $TMPDIR hold programs"),
            };
            let exit = self.run_one(script).await.map_err(failed)?;
            if exit.code() != 0 {
                return Ok(Some((script.clone(), exit)));
            }
        }
        Ok(None)
    }

    async fn run_one(&mut self, script: &str) -> io::Result<Exit> {
        // Only the terminal's own group may read from it, so as a shell's job this process shares its group.
        let shares_group = io::stdin().is_terminal() && getpgrp() == getpid();
        let path = self.workspace.bundle.join(script);
        let start = tokio::fs::read(&path).await?;
        let mut command = Command::new(&path);
        if !start.starts_with(b"#!") && !start.contains(&0) {
            command = Command::new("sh");
            command.arg(&path);
        }
        command
            .current_dir(&self.workspace.work)
            .env("TOWPATH_CHART_NAME", &self.chart_name)
            .envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        if !shares_group {
            command.process_group(0).stdin(if io::stdin().is_terminal() { Stdio::null() } else { Stdio::inherit() });
        }
        let mut child = command.spawn()?;
        let group =
            if shares_group { Some(getpgrp()) } else { child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) };
        let mut received: Option<Signal> = None;
        loop {
            let next = select_all(self.listeners.iter_mut().map(|listener| listener.recv().boxed()));
            let kind = tokio::select! {
                status = child.wait() => {
                    let exit = Exit::of_child(status?);
                    // A script that ends well on a signal must not start the next one.
                    if exit.code() == 0 && let Some(signal) = received {
                        return Ok(Exit::Of(128 + signal.as_raw() as u8));
                    }
                    return Ok(exit);
                }
                (_, index, _) = next => FORWARDED_SIGNALS[index],
            };
            // A shared group gets Ctrl-C from the terminal, and what is sent to it comes back to this process.
            let is_known = shares_group && (received == Some(kind) || kind == Signal::INT || kind == Signal::QUIT);
            if !is_known && let Some(group) = group {
                let _ = kill_process_group(group, kind);
            }
            received = Some(kind);
            self.is_interrupted = true;
        }
    }
}
