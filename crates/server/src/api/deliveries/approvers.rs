//! Who may approve a version in a stage that has `separateApprover`, and how many approvers it takes.

use std::collections::BTreeSet;

use crate::api::{Answer, Api, Caller, Refusal};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_delivery::authoring::Published;
use towpath_delivery::history::{Approver, Publisher, Run, RunFilter, RunState};
use towpath_delivery::{Decider, already_approved};
use towpath_io::threads::blocking;

const MAX_RUNS: u32 = 500;

/// What is known of a version's author.
#[derive(Default)]
struct Author {
    /// Every name that is claimed or proved for them, in lower case.
    names: BTreeSet<String>,
    is_authenticated: bool,
}

impl Author {
    fn add_names(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if Caller::is_admins_name(&name) {
                self.names.insert(Caller::ADMIN.to_owned());
            }
            self.names.insert(name.to_lowercase());
        }
    }
}

impl Caller {
    /// Describes the caller as an approver who needs no second approver.
    pub fn as_decider(&self) -> Decider {
        // The admin token stands for nobody, so two tokens that it made may belong to two people.
        let identities = self.identities.iter().filter(|identity| *identity != Caller::ADMIN);
        let identities = identities.map(|identity| identity.to_lowercase()).collect();
        Decider { approver: Approver { name: self.name.clone(), identities }, needs_second: false }
    }
}

impl Api {
    /// Refuses a caller who may not approve this version, and otherwise says whether their approval is enough.
    pub async fn check_approver(&self, caller: &Caller, id: &ServiceId, version: &str) -> Answer<Decider> {
        let project = self.only_project().await?;
        let decider = caller.as_decider();
        if project.stage(&id.stage).is_none_or(|stage| !stage.separate_approver && stage.problems.is_empty()) {
            return Ok(decider);
        }
        if caller.identities.is_empty() {
            let problem = Problem::new(format!("stage {} needs an approver who is known by name", id.stage));
            return Err(Refusal::new(403, problem.hint("run `towpath login`, or use a named token")));
        }

        let filter =
            RunFilter { service: Some(id.service.clone()), version: Some(version.to_owned()), ..RunFilter::default() };
        let runs = self.history(&project.name).await?.runs(&filter, None, MAX_RUNS).await?;
        let waiting: Vec<&Run> =
            runs.iter().filter(|run| run.stage == id.stage && run.state == RunState::WaitingForApproval).collect();
        let author = self.author(format!("{}-{version}", id.service), &runs, &waiting).await?;
        if caller.identities.iter().any(|identity| author.names.contains(&identity.to_lowercase())) {
            let problem =
                Problem::new(format!("stage {} needs an approver other than the version's publisher", id.stage));
            return Err(Refusal::new(403, problem.hint("ask someone else")));
        }

        let has_approved = |run: &&Run| {
            let first = run.running_task().and_then(|task| task.first_approver.as_ref());
            first.is_some_and(|first| first.is_same_person(&decider.approver))
        };
        if !author.is_authenticated && !waiting.is_empty() && waiting.iter().all(has_approved) {
            return Err(Refusal::new(403, already_approved(&decider.approver)));
        }
        Ok(Decider { needs_second: !author.is_authenticated, ..decider })
    }

    /// Collects what is known of a tag's author. Proof counts only if it is for the commit that the waiting runs deliver.
    async fn author(&self, tag: String, runs: &[Run], waiting: &[&Run]) -> Answer<Author> {
        let project = self.only_project().await?;
        let is_delivered =
            |commit: &str| !waiting.is_empty() && waiting.iter().all(|run| run.commit.as_deref() == Some(commit));
        let mut author = Author::default();
        let started_by_the_tag = runs.iter().filter(|run| run.cause.reason == format!("tag {tag}"));
        author.add_names(started_by_the_tag.map(|run| run.cause.actor.clone()));

        if let Some(publisher) = self.history(&project.name).await?.publisher(&tag).await? {
            author.is_authenticated |= is_delivered(&publisher.commit);
            author.add_names(publisher.names);
        }
        let read = move || -> Result<_> {
            Ok((project.snapshot.tag(&tag)?, project.snapshot.tag_signers(&tag).unwrap_or_default()))
        };
        if let (Some(tag), signers) = blocking(read).await?? {
            author.is_authenticated |= !signers.is_empty() && is_delivered(&tag.commit);
            author.add_names(signers);
            author.add_names([tag.maker, tag.maker_email]);
        }
        Ok(author)
    }

    /// Records who has made a version through the server. Without that record, the version takes two approvers.
    pub async fn note_publisher(&self, project: &str, published: &Published, caller: &Caller) {
        let mut names = vec![caller.name.clone()];
        // The maker of a pipeline's token is not the author of all that the pipeline publishes.
        if caller.token_name().is_none() {
            names.extend(caller.identities.clone());
        }
        let publisher = Publisher { commit: published.commit.clone(), names };
        let saved = async { Answer::Ok(self.history(project).await?.set_publisher(&published.tag, &publisher).await?) };
        if let Err(refusal) = saved.await {
            tracing::warn!(tag = published.tag, "the version's publisher is not on record: {}", refusal.message);
        }
    }
}
