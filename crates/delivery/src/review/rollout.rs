//! Tracks a merged pull request until its change has reached each stage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::bot::FollowerContext;
use super::comment::MAX_STATUS_BYTES;
use super::markdown::text::code;
use super::proposal::Proposal;
use super::rollout_state::{self, RolloutState};
use towpath_config::{self as config, Project};
use towpath_core::digest::Digest;
use towpath_core::object::{STAGE_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_git::{Ancestry, Snapshot};
use towpath_io::threads::blocking;
use towpath_kube::Records;

/// How long to wait for the merge commit. One that a forced push has removed never arrives.
const MERGE_COMMIT_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct MergeRollout {
    /// The merge commit. It is empty if the forge names none.
    commit: String,
    /// What each changed service was when the merge was first seen.
    expected: BTreeMap<ServiceId, Revision>,
    states: BTreeMap<ServiceId, RolloutState>,
}

/// Identifies what a stage should run of a service, so that a later change to it is noticed.
#[derive(PartialEq)]
enum Revision {
    NotInStage,
    InvalidInputs,
    Inputs(Digest),
}

impl Revision {
    fn of(project: &Project, id: &ServiceId) -> Self {
        match project.placements.get(id) {
            Some(placement) => placement.digest().map_or(Self::InvalidInputs, Self::Inputs),
            None => Self::NotInStage,
        }
    }
}

/// Returns the services that the merge commit changed. It fails until the snapshot's head includes that commit.
fn touched_by(snapshot: &Snapshot, commit: &str) -> Result<Vec<ServiceId>> {
    if snapshot.descent(snapshot.head_id().unwrap_or(""), commit) != Ancestry::Descends {
        let problem = Problem::new(format!("the merge {commit:.10} is not in a commit that loads yet"));
        return Err(problem.hint("if this lasts, run `towpath validate` on the branch").transient());
    }
    let after = snapshot.at_commit(commit)?;
    let Some(parent) = after.lineage().get(1).and_then(|parent| after.commit(parent)) else { return Ok(Vec::new()) };
    let before = after.at_commit(&parent)?;
    let proposal = Proposal::new("", &before, config::load(before.clone()).ok().map(Arc::new), &after)?;
    Ok(proposal.sides.into_iter().flat_map(|sides| sides.touched).collect())
}

/// Returns the comment's text for a merge that cannot be tracked. Until the wait has timed out it returns `problem`, so
/// that the caller retries.
pub fn give_up(problem: Problem, waited: Duration) -> Result<String> {
    if waited < MERGE_COMMIT_TIMEOUT {
        return Err(problem);
    }
    Ok(format!(
        "### Merged\n\nTowpath gave up following it after an hour: {}. A forced push may have removed the merge, or the \
         branch does not load. `towpath status` shows what each stage runs.\n",
        code(problem.message)
    ))
}

impl MergeRollout {
    /// `touched` holds the services that the last plan changed. That plan may be of an earlier commit than the one that
    /// was merged.
    pub async fn new(project: Arc<Project>, commit: String, mut touched: BTreeSet<ServiceId>) -> Result<Self> {
        blocking(move || {
            if !commit.is_empty() {
                touched.extend(touched_by(&project.snapshot, &commit)?);
            }
            let expected = touched.into_iter().map(|id| (id.clone(), Revision::of(&project, &id))).collect();
            Ok(Self { commit, expected, states: BTreeMap::new() })
        })
        .await?
    }

    pub fn is_over(&self) -> bool {
        self.states.len() == self.expected.len() && self.states.values().all(RolloutState::is_final)
    }

    /// Updates each service's state, and returns the comment's text. A service that has reached a final state keeps it.
    pub async fn update(&mut self, shared: &FollowerContext, project: &Project) -> Result<String> {
        self.expected.retain(|id, _| shared.scope.covers(id));
        let unfinished: Vec<&ServiceId> =
            self.expected.keys().filter(|id| self.states.get(id).is_none_or(|state| !state.is_final())).collect();

        // A service that has left the project is being removed for as long as its record exists.
        let removed = unfinished.iter().filter(|id| !project.placements.contains_key(id));
        let stages_with_removals: BTreeSet<&str> = removed.map(|id| id.stage.as_str()).collect();
        let mut recorded_statuses = BTreeMap::new();
        for stage in stages_with_removals {
            let mut query = Records::query(Some(&project.name));
            query.labels += &format!(",{STAGE_LABEL}={stage}");
            for record in Records(&shared.context.home).find(&query).await? {
                recorded_statuses.insert(record.spec.id(), record.status);
            }
        }

        for id in unfinished {
            let state = if self.expected.get(id) != Some(&Revision::of(project, id)) {
                RolloutState::Superseded
            } else if let Some(placement) = project.placements.get(id) {
                RolloutState::of(placement, &shared.progress_tracker)
            } else if let Some(status) = recorded_statuses.remove(id) {
                let state = RolloutState::of_status(status.sync, status.health, status.message);
                if state.is_final() { RolloutState::Waiting(String::new()) } else { state }
            } else {
                RolloutState::Removed
            };
            self.states.insert(id.clone(), state);
        }
        let lines = rollout_state::lines(&self.states, |stage| project.stage_rank(stage), MAX_STATUS_BYTES - 200);
        let body = if lines.is_empty() { "It changed no stage.\n".to_owned() } else { lines };
        Ok(match self.commit.as_str() {
            "" => format!("### Merged\n\n{body}"),
            commit => format!("### Merged as {}\n\n{body}", code(format!("{commit:.10}"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_git::{Edits, Entry, Origin};

    #[test]
    fn a_merge_that_never_arrives_is_given_up_with_its_cause() {
        let absent = || Problem::new("the merge is absent").transient();
        assert_eq!(give_up(absent(), Duration::from_secs(60)), Err(absent()));
        assert!(give_up(absent(), MERGE_COMMIT_TIMEOUT).unwrap().contains("after an hour: `the merge is absent`"));
    }

    #[tokio::test]
    async fn only_a_merge_commit_that_the_forge_names_is_waited_for() {
        let shipyard = "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: p}\nspec: {stages: [{name: dev}]}";
        let folder = tempfile::tempdir().unwrap();
        let mut edits = Edits::default();
        edits.put(".keptn/shipyard.yaml", Entry::file(shipyard));
        let empty = Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
        let project = Arc::new(config::load(empty.edited(&edits).unwrap()).unwrap());
        let planned = BTreeSet::from([ServiceId::new("dev", "web")]);

        let named = MergeRollout::new(project.clone(), "a".repeat(40), planned.clone()).await;
        assert!(named.is_err_and(|problem| problem.is_transient));
        let unnamed = MergeRollout::new(project, String::new(), planned.clone()).await.unwrap();
        assert!(unnamed.expected.keys().eq(&planned));
    }
}
