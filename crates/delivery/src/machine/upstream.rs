//! Runs whose sequence has several triggers. Such a run waits until its version has passed in all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::advance::{Step, wait};
use super::evidence::describe;
use super::{Machine, Rules};
use crate::history::{DatedVersion, EventKind, Run, RunState, SequenceResult, UpstreamWait, Verdict, WaitState};
use crate::history::{TaskKind, TaskState};
use towpath_config::Shipyard;
use towpath_config::triggers::{Prerequisite, SequenceId, TriggerFilter};
use towpath_core::object::ServiceId;
use towpath_core::wording::list;

/// How a version stands in a sequence that a run waits for.
enum Upstream {
    Passed(Verdict),
    Pending,
    /// The version will not pass, for this reason.
    Failed(String),
}

/// Returns the wait for a sequence's prerequisites, if it has several.
pub(super) fn wait_of(shipyard: &Shipyard, id: &SequenceId, state: WaitState) -> Option<UpstreamWait> {
    let sequences: Vec<SequenceId> = shipyard.prerequisites(id).into_iter().map(|found| found.id).collect();
    if sequences.len() > 1 { Some(UpstreamWait { sequences, state }) } else { None }
}

/// Whether `waiting` must wait for the open run `other` before it judges the prerequisite `id`.
///
/// `earlier` are the sequences that lead to the prerequisite, and `newest` is its newest result so far.
fn may_change_result(
    other: &Run,
    waiting: &Run,
    id: &SequenceId,
    earlier: &BTreeSet<SequenceId>,
    newest: Option<&SequenceResult>,
) -> bool {
    let is_same_delivery = other.context == waiting.context;
    if other.sequence_id() == *id {
        // A run of the prerequisite itself counts unless another delivery started it before the newest result's run.
        return is_same_delivery || newest.is_none_or(|newest| other.number > newest.number);
    }
    // An earlier sequence may still trigger the prerequisite. Another delivery counts only while there is no result.
    let leads_to_it = earlier.contains(&other.sequence_id()) && !other.cause.only;
    leads_to_it && (is_same_delivery || newest.is_none())
}

impl Machine {
    /// Ends the run's wait once all upstream sequences have passed, or aborts the run if one of them will not pass.
    pub(super) fn await_upstream(&mut self, run: &mut Run, rules: &impl Rules) -> Step {
        let shipyard = rules.shipyard();
        if shipyard.sequence(&run.stage, &run.sequence).is_none() {
            self.abort(run, format!("the sequence {} was removed", run.sequence_id()));
            return Step::Stop;
        }
        let prerequisites = shipyard.prerequisites(&run.sequence_id());
        let sequences: Vec<SequenceId> = prerequisites.iter().map(|found| found.id.clone()).collect();
        let mut pending = Vec::new();
        let mut worst = None;
        for prerequisite in &prerequisites {
            let id = &prerequisite.id;
            match self.upstream(run, prerequisite, shipyard) {
                Upstream::Passed(result) => worst = worst.max(Some(result)),
                Upstream::Pending if shipyard.sequence(&id.stage, &id.sequence).is_none() => {
                    pending.push(format!("{id}, which the shipyard lacks"));
                }
                Upstream::Pending => pending.push(id.to_string()),
                Upstream::Failed(reason) => {
                    run.wait = Some(UpstreamWait { sequences, state: WaitState::Failed });
                    self.abort(run, reason);
                    return Step::Stop;
                }
            }
        }
        if pending.is_empty() {
            run.wait = Some(UpstreamWait { sequences, state: WaitState::Passed });
            run.incoming = worst.or(run.incoming);
            return Step::Continue;
        }
        run.wait = Some(UpstreamWait { sequences, state: WaitState::Waiting });
        let message = format!("waiting for {} to pass {}", run.version, list(&pending, 8));
        match run.paused_by.clone() {
            Some(by) => wait(run, RunState::Paused, format!("paused by {by}, and {message}")),
            None => wait(run, RunState::WaitingForUpstream, message),
        }
    }

    /// Works out whether the run's version has passed one prerequisite, may still pass it, or will not.
    fn upstream(&self, run: &Run, prerequisite: &Prerequisite, shipyard: &Shipyard) -> Upstream {
        let id = &prerequisite.id;
        let earlier = shipyard.upstream_of(id);
        let newest = self.newest_result(run, id);
        if self.others_of_version(run).any(|other| may_change_result(other, run, id, &earlier, newest)) {
            return Upstream::Pending;
        }
        if let Some(objection) = self.objection(run, id) {
            return Upstream::Failed(objection.reason);
        }

        let is_skipped = run.cause.skips(&id.stage);
        let Some(newest) = newest else {
            for before in &earlier {
                if let Some(ended) = self.newest_result(run, before)
                    && ended.result.is_none_or(|result| result == Verdict::Fail)
                {
                    return Upstream::Failed(describe(&before.stage, ended));
                }
            }
            if is_skipped {
                return Upstream::Passed(Verdict::Pass);
            }
            if let Upstream::Passed(result) = self.older_pass(run, prerequisite) {
                return Upstream::Passed(result);
            }
            let never_started =
                [id].into_iter().chain(&earlier).find_map(|id| self.why_never_started(run, id, shipyard));
            return never_started.map_or(Upstream::Pending, Upstream::Failed);
        };
        let is_selected = |result: Verdict| {
            prerequisite.triggers.iter().any(|trigger| trigger.selects_any(result.as_str(), &newest.last_tasks))
        };
        match newest.result {
            Some(result) if is_skipped || is_selected(result) => Upstream::Passed(result),
            Some(result) => {
                Upstream::Failed(format!("{id} ended with `{result}` (run {}), which no trigger selects", newest.run))
            }
            None => Upstream::Failed(describe(&id.stage, newest)),
        }
    }

    /// Says why a sequence has not run for the version, if every sequence that could trigger it has ended without
    /// doing so.
    fn why_never_started(&self, run: &Run, id: &SequenceId, shipyard: &Shipyard) -> Option<String> {
        if self.newest_result(run, id).is_some() {
            return None;
        }
        let followers = shipyard.downstream_of(id, TriggerFilter::Passes);
        let mut reason = None;
        for trigger in shipyard.sequence(&id.stage, &id.sequence)?.triggered_on {
            let source = trigger.source();
            let ended = self.newest_result(run, &source);
            if ended.is_none() && (source == *id || followers.contains(&source)) {
                // A trigger that loops back cannot start the sequence for the first time.
                continue;
            }
            let ended = ended?;
            let result = ended.result?;
            if trigger.selects_any(result.as_str(), &ended.last_tasks) {
                return None;
            }
            reason = Some(format!("{id} was not started: {source} ended with `{result}` (run {})", ended.run));
        }
        reason
    }

    /// A stage also remembers the versions that passed before its oldest result on record, but not how well. Such a
    /// pass counts as a warning, so that it satisfies no selector or automatic approval that asks for more.
    fn older_pass(&self, run: &Run, prerequisite: &Prerequisite) -> Upstream {
        let Some(stage_record) = self.stage_records.get(&ServiceId::new(&prerequisite.id.stage, &run.service)) else {
            return Upstream::Pending;
        };
        let has_passed = DatedVersion::find(&stage_record.passed, &run.version).is_some();
        let has_results = stage_record.results.iter().any(|result| result.version == run.version);
        let takes_warnings = prerequisite.triggers.iter().any(|trigger| trigger.selects("warning", ""));
        if has_passed && !has_results && takes_warnings {
            Upstream::Passed(Verdict::Warning)
        } else {
            Upstream::Pending
        }
    }

    pub(super) fn newest_result(&self, run: &Run, id: &SequenceId) -> Option<&SequenceResult> {
        self.stage_records.get(&ServiceId::new(&id.stage, &run.service))?.result(&run.version, &id.sequence)
    }

    /// Returns the other open runs of the same version of the same service.
    fn others_of_version<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a Run> {
        self.open_runs()
            .filter(|other| other.service == run.service && other.version == run.version && other.number != run.number)
    }

    /// Whether the end of `ended` must start no further run of a sequence that waits for several.
    pub(super) fn has_started_once(&self, ended: &Run, id: &SequenceId, shipyard: &Shipyard) -> bool {
        let is_of_it = |other: &&Run| {
            other.service == ended.service && other.version == ended.version && other.sequence_id() == *id
        };
        self.runs.values().filter(is_of_it).any(|other| {
            let is_same_delivery = other.context == ended.context;
            match other.wait_state() {
                // A run that a person aborted while it waited stays aborted.
                Some(WaitState::Waiting) => other.is_open() || is_same_delivery,
                Some(WaitState::Passed) => other.is_open() && !other.has_deployed(),
                // A run that a person let go ahead takes the place of the new run.
                Some(WaitState::Bypassed) => !other.cause.only && (other.is_open() || is_same_delivery),
                // While the cause of a failed wait stands, a new run would only be aborted in the same way.
                Some(WaitState::Failed) => is_same_delivery && self.has_failed_prerequisite(other, shipyard),
                None => false,
            }
        })
    }

    fn has_failed_prerequisite(&self, run: &Run, shipyard: &Shipyard) -> bool {
        let prerequisites = shipyard.prerequisites(&run.sequence_id());
        prerequisites
            .iter()
            .any(|prerequisite| matches!(self.upstream(run, prerequisite, shipyard), Upstream::Failed(_)))
    }

    /// Makes open runs wait that one trigger started although their sequence has several, as release 0.1.0 did.
    /// Where that left several such runs of one delivery, the first stays. A run that is already at work is left alone.
    pub fn add_missing_waits(&mut self, rules: &impl Rules) {
        let mut found = Vec::new();
        for run in self.open_runs() {
            let is_at_work = run.running_task().is_some_and(|task| task.kind() != TaskKind::Approval);
            if run.wait.is_some() || run.incoming == Some(Verdict::Fail) || run.has_deployed() || is_at_work {
                continue;
            }
            if let Some(parent) = self.parent(run)
                && let Some(wait) = wait_of(rules.shipyard(), &run.sequence_id(), WaitState::Waiting)
                && wait.sequences.contains(&parent.sequence_id())
            {
                found.push((run.number, wait));
            }
        }
        let mut first_runs = BTreeMap::new();
        for (number, wait) in found {
            self.update(number, |machine, run| {
                let first = first_runs.entry((run.context.clone(), run.sequence_id())).or_insert(run.id.clone());
                if *first != run.id {
                    return machine.abort(run, format!("run {first} delivers the same version"));
                }
                if let Some(approval) = run.running_index() {
                    run.tasks[approval].state = TaskState::Pending;
                }
                run.wait = Some(wait);
            });
        }
    }

    /// Lets a run skip the wait for its triggers, because a person has requested the version for this stage.
    pub fn bypass_wait(&mut self, number: i64, actor: &str, rules: &impl Rules) {
        self.update(number, |machine, run| {
            let can_bypass = run.triggered_by.is_none() || run.wait_state() == Some(WaitState::Waiting);
            if !can_bypass || run.wait_state() == Some(WaitState::Bypassed) {
                return;
            }
            run.wait = wait_of(rules.shipyard(), &run.sequence_id(), WaitState::Bypassed);
            if let Some(note) = run.bypass_note() {
                // The result of one upstream stage must not approve the version automatically.
                run.incoming = None;
                machine.record_run_event(run, EventKind::RunBypassed, format!("{actor} {note}"));
            }
        });
    }

    /// Returns the runs whose wait would end if this run were aborted.
    pub fn waiting_for<'a>(&'a self, run: &'a Run, shipyard: &Shipyard) -> Vec<&'a Run> {
        let own = run.sequence_id();
        let needs_it = |id: &SequenceId| *id == own || shipyard.upstream_of(id).contains(&own);
        let is_waiting_for_it = |other: &&Run| match &other.wait {
            Some(UpstreamWait { sequences, state: WaitState::Waiting }) => sequences.iter().any(needs_it),
            _ => false,
        };
        self.others_of_version(run).filter(is_waiting_for_it).collect()
    }
}
