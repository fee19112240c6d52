//! Starts, restarts and stops projects, so that the running ones match the server's config file.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::{mpsc, watch};
use url::Url;

use super::config_file::Config;
use super::project::{ProjectSettings, RunningProject, Shared};
use super::{config_errors, config_file};
use crate::api::Hub;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::{blocking, lock};

const CONFIG_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The key of the project that the command line names, which no project in the file can have.
const COMMAND_LINE_PROJECT: &str = "";

pub struct Host {
    pub shared: Shared,
    pub hub: Arc<Hub>,
    pub config: Option<PathBuf>,
    pub public_url: Option<Url>,
    pub is_config_ok: Arc<AtomicBool>,
    pub running: BTreeMap<String, RunningProject>,
    /// The projects that other replicas should hold.
    pub assigned_elsewhere: watch::Receiver<BTreeSet<String>>,
}

impl Host {
    /// Follows the config file for ever. It fails only at the start, or on a problem that affects every project.
    pub async fn run(&mut self, command_line_project: Option<ProjectSettings>) -> Result<Infallible, Vec<Problem>> {
        let (sender, mut fatal) = mpsc::unbounded_channel();
        if let Some(settings) = command_line_project {
            self.running.insert(COMMAND_LINE_PROJECT.to_owned(), self.start(settings, &sender).await?);
        }
        let mut logged_problems = None;
        loop {
            let is_first_load = logged_problems.is_none();
            let problems = match self.load().await {
                Ok(Some(config)) => self.apply_config(config, &sender).await,
                Ok(None) => Vec::new(),
                Err(problems) if is_first_load => return Err(problems),
                Err(problems) => problems,
            };
            self.is_config_ok.store(problems.is_empty(), Ordering::Relaxed);
            if logged_problems.as_ref() != Some(&problems) {
                for problem in &problems {
                    tracing::error!("{problem}");
                }
                logged_problems = Some(problems);
            }
            self.hub.projects.send_replace(self.running.values().map(|project| project.hosted.clone()).collect());
            for project in self.running.values() {
                let is_its_turn =
                    project.hosted.name().is_none_or(|name| !self.assigned_elsewhere.borrow().contains(&name));
                project.is_its_turn.send_if_modified(|before| std::mem::replace(before, is_its_turn) != is_its_turn);
            }
            if let Ok(Some(problem)) = tokio::time::timeout(CONFIG_POLL_INTERVAL, fatal.recv()).await {
                return Err(problem.into());
            }
        }
    }

    async fn start(&self, settings: ProjectSettings, fatal: &mpsc::UnboundedSender<Problem>) -> Result<RunningProject> {
        RunningProject::start(&self.shared, settings, self.hub.identities.database_health.clone(), fatal.clone()).await
    }

    async fn load(&self) -> Result<Option<Config>, Vec<Problem>> {
        let Some(path) = self.config.clone() else { return Ok(None) };
        let public_url = self.public_url.clone();
        blocking(move || config_file::load(&path, public_url.as_ref())).await?.map(Some)
    }

    /// Applies the config and returns its problems. A project whose entry is broken keeps running as it was.
    async fn apply_config(&mut self, config: Config, fatal: &mpsc::UnboundedSender<Problem>) -> Vec<Problem> {
        *lock(&self.hub.identities.bindings) = config.bindings;
        self.hub.provider.send_replace(config.provider);
        let is_outdated = |name: &String, project: &mut RunningProject| match config.projects.get(name) {
            Some(Ok(settings)) => settings.fingerprint != project.fingerprint || project.has_ended(),
            Some(Err(_)) => false,
            None => name != COMMAND_LINE_PROJECT,
        };
        let mut stopping = Vec::new();
        for (project, running) in self.running.extract_if(.., is_outdated) {
            tracing::info!(project, "its entry has changed, so it stops");
            stopping.push(running.stop());
        }
        join_all(stopping).await;
        let mut problems = Vec::new();
        let mut broken = BTreeMap::new();
        for (name, settings) in config.projects {
            let command_line_name = self.running.get(COMMAND_LINE_PROJECT).and_then(|project| project.hosted.name());
            let problem = match settings {
                _ if command_line_name.as_ref() == Some(&name) => {
                    Problem::new(format!("project {name} is also the command line's")).hint("name it once")
                }
                Ok(_) if self.running.contains_key(&name) => continue,
                Ok(settings) => match self.start(settings, fatal).await {
                    Ok(project) => {
                        self.running.insert(name, project);
                        continue;
                    }
                    Err(problem) => problem.about(format_args!("project {name}")),
                },
                Err(problem) => problem,
            };
            if let Some(entry) = config.entries.get(&name) {
                broken.insert(name.clone(), config_errors::for_users(&name, &problem, entry));
            }
            problems.push(problem);
        }
        self.hub.broken.send_replace(broken);
        problems
    }

    pub async fn stop(self) {
        join_all(self.running.into_values().map(RunningProject::stop)).await;
    }
}
