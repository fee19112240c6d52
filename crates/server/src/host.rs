//! Keeps the projects that run equal to the operator's file.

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
use super::project::{ProjectSettings, Running, Shared};
use super::{config_file, faults};
use crate::api::Hub;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::{blocking, lock};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The key of the project that the command line names, which no project in the file can have.
const NAMED: &str = "";

pub struct Host {
    pub shared: Shared,
    pub hub: Arc<Hub>,
    pub config: Option<PathBuf>,
    pub public_url: Option<Url>,
    pub is_config_ok: Arc<AtomicBool>,
    pub running: BTreeMap<String, Running>,
    /// Which projects other replicas should have.
    pub others_turns: watch::Receiver<BTreeSet<String>>,
}

impl Host {
    /// It fails only at the start, or for what no project could work with.
    pub async fn run(&mut self, named: Option<ProjectSettings>) -> Result<Infallible, Vec<Problem>> {
        let (sender, mut fatal) = mpsc::unbounded_channel();
        if let Some(settings) = named {
            self.running.insert(NAMED.to_owned(), self.start(settings, &sender).await?);
        }
        let mut said = None;
        loop {
            let problems = match self.load().await {
                Ok(Some(config)) => self.adopt(config, &sender).await,
                Ok(None) => Vec::new(),
                Err(problems) if said.is_none() => return Err(problems),
                Err(problems) => problems,
            };
            self.is_config_ok.store(problems.is_empty(), Ordering::Relaxed);
            if said.replace(problems.clone()).as_ref() != Some(&problems) {
                problems.iter().for_each(|problem| tracing::error!("{problem}"));
            }
            self.hub.projects.send_replace(self.running.values().map(|project| project.hosted.clone()).collect());
            for project in self.running.values() {
                let is_its_turn = project.hosted.name().is_none_or(|name| !self.others_turns.borrow().contains(&name));
                project.is_its_turn.send_if_modified(|before| std::mem::replace(before, is_its_turn) != is_its_turn);
            }
            if let Ok(Some(problem)) = tokio::time::timeout(LOOK_EVERY, fatal.recv()).await {
                return Err(problem.into());
            }
        }
    }

    async fn start(&self, settings: ProjectSettings, fatal: &mpsc::UnboundedSender<Problem>) -> Result<Running> {
        Running::start(&self.shared, settings, self.hub.identities.database_health.clone(), fatal.clone()).await
    }

    async fn load(&self) -> Result<Option<Config>, Vec<Problem>> {
        let (Some(path), public_url) = (self.config.clone(), self.public_url.clone()) else { return Ok(None) };
        blocking(move || config_file::load(&path, public_url.as_ref())).await?.map(Some)
    }

    /// A project whose entry is broken goes on as it was.
    async fn adopt(&mut self, config: Config, fatal: &mpsc::UnboundedSender<Problem>) -> Vec<Problem> {
        *lock(&self.hub.identities.bindings) = config.bindings;
        self.hub.provider.send_replace(config.provider);
        let is_outdated = |name: &String, project: &mut Running| match config.projects.get(name) {
            Some(Ok(settings)) => settings.fingerprint != project.fingerprint || project.has_ended(),
            entry => entry.is_none() && name != NAMED,
        };
        let stopping = self
            .running
            .extract_if(.., is_outdated)
            .inspect(|(project, _)| tracing::info!(project, "its entry has changed, so it stops"));
        join_all(stopping.map(|(_, project)| project.stop()).collect::<Vec<_>>()).await;
        let (mut problems, mut broken) = (Vec::new(), BTreeMap::new());
        for (name, settings) in config.projects {
            let is_named = self.running.get(NAMED).is_some_and(|project| project.hosted.name().as_ref() == Some(&name));
            let problem = match settings {
                _ if is_named => {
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
                broken.insert(name.clone(), faults::for_users(&name, &problem, entry));
            }
            problems.push(problem);
        }
        self.hub.broken.send_replace(broken);
        problems
    }

    pub async fn stop(self) {
        join_all(self.running.into_values().map(Running::stop)).await;
    }
}
