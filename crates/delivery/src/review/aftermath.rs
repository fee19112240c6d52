//! Follows a merged change into each stage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::bot::Shared;
use super::comment::LONGEST_NEWS;
use super::markdown::text::code;
use super::proposal::Proposal;
use super::states::{self, State};
use towpath_config::{self as config, Project};
use towpath_core::digest::Digest;
use towpath_core::object::{STAGE_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_git::{Ancestry, Snapshot};
use towpath_io::threads::blocking;
use towpath_kube::Records;

/// A merge that a forced push has taken away never arrives.
const LONGEST_WAIT_FOR_COMMIT: Duration = Duration::from_secs(3600);

pub struct Aftermath {
    /// Empty if the forge names none.
    commit: String,
    /// Each service's `identity` when it was first seen after the merge.
    expected: BTreeMap<ServiceId, Option<Option<Digest>>>,
    states: BTreeMap<ServiceId, State>,
}

/// `None` if the service is not in the stage, and `Some(None)` if its inputs do not load.
fn identity(project: &Project, id: &ServiceId) -> Option<Option<Digest>> {
    project.placements.get(id).map(|placement| placement.digest())
}

/// Fails until the head has the merge.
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

/// What to say of a merge that cannot be followed. Until it has been tried for long enough, it is the problem again.
pub fn give_up(problem: Problem, waited: Duration) -> Result<String> {
    if waited < LONGEST_WAIT_FOR_COMMIT {
        return Err(problem);
    }
    Ok(format!(
        "### Merged\n\nTowpath gave up following it after an hour: {}. A forced push may have removed the merge, or the \
         branch does not load. `towpath status` shows what each stage runs.\n",
        code(problem.message)
    ))
}

impl Aftermath {
    /// `touched` is as of the last plan, which may be of an earlier commit than the one that was merged.
    pub async fn new(project: Arc<Project>, commit: String, mut touched: BTreeSet<ServiceId>) -> Result<Self> {
        blocking(move || {
            if !commit.is_empty() {
                touched.extend(touched_by(&project.snapshot, &commit)?);
            }
            let expected = touched.into_iter().map(|id| (id.clone(), identity(&project, &id))).collect();
            Ok(Self { commit, expected, states: BTreeMap::new() })
        })
        .await?
    }

    pub fn is_over(&self) -> bool {
        self.states.len() == self.expected.len() && self.states.values().all(State::is_final)
    }

    /// What to say of it now. What has ended well stays as it ended.
    pub async fn look(&mut self, shared: &Shared, project: &Project) -> Result<String> {
        self.expected.retain(|id, _| shared.scope.covers(id));
        let open: Vec<&ServiceId> =
            self.expected.keys().filter(|id| self.states.get(id).is_none_or(|state| !state.is_final())).collect();
        let emptied: BTreeSet<&str> =
            open.iter().filter(|id| !project.placements.contains_key(id)).map(|id| id.stage.as_str()).collect();
        let mut left = BTreeMap::new();
        for stage in emptied {
            let mut query = Records::query(Some(&project.name));
            query.labels += &format!(",{STAGE_LABEL}={stage}");
            left.extend(
                Records(&shared.context.home)
                    .find(&query)
                    .await?
                    .into_iter()
                    .map(|record| (record.spec.id(), record.status)),
            );
        }
        for id in open {
            let state = match (project.placements.get(id), left.remove(id)) {
                _ if self.expected.get(id) != Some(&identity(project, id)) => State::Overtaken,
                (Some(placement), _) => State::of(placement, &shared.standings),
                (None, Some(status)) => Some(State::of_status(status.sync, status.health, status.message))
                    .filter(|state| !state.is_final())
                    .unwrap_or(State::Waiting(String::new())),
                (None, None) => State::Removed,
            };
            self.states.insert(id.clone(), state);
        }
        let lines = states::lines(&self.states, |stage| project.stage_rank(stage), LONGEST_NEWS - 200);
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
        assert!(give_up(absent(), LONGEST_WAIT_FOR_COMMIT).unwrap().contains("after an hour: `the merge is absent`"));
    }

    #[tokio::test]
    async fn only_a_merge_commit_that_the_forge_names_is_waited_for() {
        let shipyard = "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: p}\nspec: {stages: [{name: dev}]}";
        let (folder, mut edits) = (tempfile::tempdir().unwrap(), Edits::default());
        edits.put(".keptn/shipyard.yaml", Entry::file(shipyard));
        let empty = Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
        let project = Arc::new(config::load(empty.edited(&edits).unwrap()).unwrap());
        let planned = BTreeSet::from([ServiceId::new("dev", "web")]);

        let named = Aftermath::new(project.clone(), "a".repeat(40), planned.clone()).await;
        assert!(named.is_err_and(|problem| problem.is_transient));
        let unnamed = Aftermath::new(project, String::new(), planned.clone()).await.unwrap();
        assert!(unnamed.expected.keys().eq(&planned));
    }
}
