//! Tests of the state machine, and the harness that drives it.

mod gates;
mod properties;
mod several_triggers;

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde_json::{Value, json};

use super::endings::MAX_ROUNDS;
use super::*;
use crate::history::{Effect, RunState, TaskState, Verdict};
use towpath_kube::{Scope, Suspension};

struct FakeRules {
    shipyard: Shipyard,
    frozen_until: Time,
    pins: HashMap<ServiceId, Vec<String>>,
    /// The tasks that have no executor.
    unanswered: Vec<&'static str>,
}

impl Rules for FakeRules {
    fn shipyard(&self) -> &Shipyard {
        &self.shipyard
    }

    fn head(&self) -> &str {
        "head"
    }

    fn freeze(&self, _: &str, now: Time) -> Option<(Time, String)> {
        if now < self.frozen_until { Some((self.frozen_until, String::new())) } else { None }
    }

    fn order(&self, one: &Version, other: &Version) -> Option<Ordering> {
        Version::semver_order(&one.name, &other.name)
    }

    fn pinned(&self, id: &ServiceId) -> Option<Vec<String>> {
        self.pins.get(id).cloned()
    }

    fn declares(&self, _: &Run, _: &crate::history::Task) -> bool {
        false
    }

    fn has_executor(&self, task: &str) -> bool {
        !self.unanswered.contains(&task)
    }
}

/// Drives a machine. It has a stand-in for the database and a log of every task that was started.
struct Harness {
    rules: FakeRules,
    machine: Machine,
    runs: BTreeMap<i64, Run>,
    stage_records: HashMap<ServiceId, StageRecord>,
    events: Vec<Event>,
}

/// Builds a sequence. `tasks` are names separated by spaces, where `NAME+DELAY` sets `triggeredAfter`. A trigger is
/// `EVENT` or `EVENT KEY VALUE`.
fn sequence(name: &str, triggers: &[&str], tasks: &str) -> Value {
    let trigger = |text: &&str| match text.split(' ').collect::<Vec<_>>()[..] {
        [event, key, value] => json!({"event": format!("{event}.finished"), "selector": {"match": {key: value}}}),
        _ => json!({"event": format!("{text}.finished")}),
    };
    let task = |name: &str| match name.split_once('+') {
        Some((name, delay)) => json!({"name": name, "triggeredAfter": delay}),
        None => json!({"name": name, "properties": {"pass": if name == "approval" { "manual" } else { "" }}}),
    };
    json!({"name": name, "triggeredOn": triggers.iter().map(trigger).collect::<Value>(), "tasks": tasks.split_whitespace().map(task).collect::<Value>()})
}

impl Harness {
    fn new(stages: Vec<(&str, Vec<Value>)>) -> Self {
        let stages: Value =
            stages.into_iter().map(|(name, sequences)| json!({"name": name, "sequences": sequences})).collect();
        let shipyard = serde_json::from_value(json!({"apiVersion": "", "spec": {"stages": stages}})).unwrap();
        let machine = Machine::new(Vec::new(), Vec::new(), 0, Time::UNIX_EPOCH);
        Self {
            rules: FakeRules { shipyard, frozen_until: Time::UNIX_EPOCH, pins: HashMap::new(), unanswered: Vec::new() },
            machine,
            runs: BTreeMap::new(),
            stage_records: HashMap::new(),
            events: Vec::new(),
        }
    }

    /// Advances the machine, and saves its changes.
    fn settle(&mut self) {
        self.machine.advance(&self.rules);
        let changes = self.machine.take_changes();
        self.runs.extend(changes.runs.into_iter().map(|run| (run.number, run)));
        self.stage_records.extend(changes.stage_records);
        self.events.extend(changes.events);
    }

    /// Replaces the machine with one that is loaded from what was saved.
    fn crash(&mut self) {
        let runs = self.runs.values().cloned().collect();
        let stage_records = self.stage_records.clone().into_iter().collect();
        self.machine = Machine::new(runs, stage_records, self.events.len() as i64, self.machine.now);
        self.settle();
    }

    fn pass_time(&mut self, seconds: u64) {
        self.machine.set_time(self.machine.now + Duration::from_secs(seconds));
        self.settle();
    }

    fn tag(&mut self, service: &str, version: &str) {
        let version = Version { name: version.to_owned(), commit: None };
        let trigger = Trigger {
            context: uuid(&[&self.events.len().to_string()]),
            service: service.to_owned(),
            version,
            ..Trigger::default()
        };
        for stage in self.rules.shipyard.first_stages("delivery") {
            self.machine.start(&trigger, stage, &self.rules.shipyard.sequence(stage, "delivery").unwrap());
        }
        self.settle();
    }

    fn running(&self) -> Vec<(Run, Task)> {
        self.runs.values().filter_map(|run| Some((run.clone(), run.running_task()?.clone()))).collect()
    }

    fn summary(&self) -> Vec<String> {
        self.running().iter().map(|(run, task)| format!("{} {} {}", run.stage, run.version, task.name)).collect()
    }

    fn complete(&mut self, run: &Run, task: &Task, result: Verdict) {
        let effect = match task.kind() {
            TaskKind::Deployment => Some((Effect::Live, run.target_version())),
            TaskKind::Rollback => Some((Effect::RolledBack, Version::default())),
            _ => None,
        };
        if let Some((effect, version)) = effect {
            self.rules.pins.insert(run.service_id(), vec![version.name.clone()]);
            self.machine.report(&task.id, Report::Pinned { effect, version, commit: None });
        }
        if is_run_by_towpath(task) {
            self.machine.report(&task.id, Report::Done(Box::new(Outcome::new(End::With(result), ""))));
        } else {
            let answer = TaskAnswer::Finished { result, message: String::new(), data: Map::new() };
            self.machine.answer(&task.id, "someone", answer).unwrap();
        }
        self.settle();
    }

    #[track_caller]
    fn end(&mut self, which: &str, result: Verdict) {
        let place =
            self.summary().iter().position(|found| found == which).unwrap_or_else(|| panic!("{:?}", self.summary()));
        let (run, task) = self.running().remove(place);
        self.complete(&run, &task, result);
    }
}

fn gated() -> Harness {
    Harness::new(vec![
        (
            "dev",
            vec![
                sequence("delivery", &[], "deployment evaluation"),
                sequence("undo", &["dev.delivery result failed"], "approval rollback"),
            ],
        ),
        ("eu", vec![sequence("delivery", &["dev.delivery"], "approval deployment")]),
        ("us", vec![sequence("delivery", &["dev.delivery evaluation.result pass"], "deployment+1m")]),
    ])
}

#[test]
fn selectors_choose_among_parallel_stages_and_a_delay_is_kept() {
    let mut harness = gated();
    harness.tag("carts", "1.0.0");
    harness.end("dev 1.0.0 deployment", Verdict::Pass);
    harness.end("dev 1.0.0 evaluation", Verdict::Warning);
    assert_eq!((harness.summary(), harness.runs.len()), (vec!["eu 1.0.0 approval".to_owned()], 2));
    harness.tag("carts", "1.1.0");
    harness.end("dev 1.1.0 deployment", Verdict::Pass);
    harness.end("dev 1.1.0 evaluation", Verdict::Pass);
    assert_eq!(harness.machine.next_wakeup(&harness.rules), Some(harness.machine.now + Duration::from_secs(60)));
    harness.pass_time(60);
    assert_eq!(harness.summary(), ["eu 1.0.0 approval", "eu 1.1.0 approval", "us 1.1.0 deployment"]);

    harness.end("eu 1.1.0 approval", Verdict::Pass);
    harness.end("eu 1.1.0 deployment", Verdict::Pass);
    assert_eq!(harness.runs[&2].state, RunState::Aborted);
    assert!(harness.runs[&2].message.contains("the newer 1.1.0 has passed"));
}

#[test]
fn a_timeout_rolls_back_ahead_of_the_queue_and_through_a_freeze() {
    let mut harness = gated();
    harness.tag("carts", "1.0.0");
    harness.tag("carts", "1.1.0");
    harness.pass_time(599);
    harness.crash();
    harness.pass_time(599);
    assert_eq!(harness.summary(), ["dev 1.0.0 deployment"]);
    harness.rules.frozen_until = harness.machine.now + Duration::from_secs(100);
    harness.pass_time(1);
    assert_eq!((harness.runs[&1].state, harness.runs[&2].state), (RunState::TimedOut, RunState::Frozen));
    harness.end("dev 1.0.0 rollback", Verdict::Pass);
    harness.pass_time(99);
    harness.tag("carts", "1.0.0");
    assert_eq!(harness.summary(), ["dev 1.1.0 deployment"]);
    assert!(harness.runs[&4].message.contains("was rolled back here"));
}

#[test]
fn time_does_not_count_while_a_suspension_of_any_scope_covers_the_service() {
    let suspension = |stage: Option<&str>, service: Option<&str>| Suspension {
        scope: Scope { stage: stage.map(str::to_owned), service: service.map(str::to_owned) },
        reason: "incident".to_owned(),
        until: None,
    };
    for (stage, service) in [(None, None), (Some("dev"), None), (None, Some("carts")), (Some("dev"), Some("carts"))] {
        let mut harness = gated();
        harness.tag("carts", "1.0.0");
        harness.pass_time(599);
        harness.machine.set_suspensions(&[suspension(stage, service)]);
        harness.pass_time(5000);
        harness.crash();
        harness.pass_time(5000);
        assert!(harness.runs[&1].message.starts_with("deployment cannot time out while"), "{stage:?} {service:?}");
        assert_eq!(harness.machine.next_wakeup(&harness.rules), None);

        harness.machine.set_suspensions(&[suspension(Some("eu"), None), suspension(None, Some("orders"))]);
        harness.pass_time(599);
        assert_eq!(harness.runs[&1].message, "deployment is running");
        harness.pass_time(1);
        assert_eq!(harness.runs[&1].state, RunState::TimedOut);
    }
}

#[test]
fn a_run_says_that_its_service_is_suspended_whatever_its_task_reports() {
    let mut harness = gated();
    harness.tag("carts", "1.0.0");
    let suspension = Suspension { scope: Scope::default(), reason: "incident".to_owned(), until: None };
    harness.machine.set_suspensions(&[suspension]);
    let task = harness.runs[&1].tasks[0].id.clone();
    for report in [
        Report::Pinned { effect: Effect::Live, version: Version::default(), commit: Some("abc".to_owned()) },
        Report::Note("rendering".to_owned()),
        Report::Outage("waiting for Prometheus".to_owned()),
    ] {
        harness.machine.report(&task, report);
        harness.settle();
        let message = &harness.runs[&1].message;
        assert!(message.starts_with("deployment cannot time out while"), "{message}");
    }
    assert_eq!(harness.runs[&1].tasks[0].message, "waiting for Prometheus");
}

#[test]
fn a_gate_in_a_sequence_of_its_own_judges_its_own_version_and_withdraws_the_pass() {
    let gate = sequence("gate", &["dev.delivery"], "evaluation");
    let mut harness = Harness::new(vec![("dev", vec![sequence("delivery", &[], "deployment"), gate])]);
    harness.tag("carts", "1.0.0");
    harness.tag("carts", "2.0.0");
    harness.end("dev 1.0.0 deployment", Verdict::Pass);
    harness.end("dev 1.0.0 evaluation", Verdict::Fail);
    assert!(!harness.stage_records[&ServiceId::new("dev", "carts")].is_good("1.0.0"));
    assert_eq!(harness.summary(), ["dev 2.0.0 deployment"]);
}

#[test]
fn a_version_that_is_unpinned_or_rolled_back_goes_no_further() {
    let mut harness = gated();
    harness.tag("carts", "1.0.0");
    harness.end("dev 1.0.0 deployment", Verdict::Pass);
    harness.rules.pins.insert(ServiceId::new("dev", "carts"), vec!["0.9.0".to_owned()]);
    harness.settle();
    assert!(harness.runs[&1].message.contains("the stage runs 0.9.0") && harness.runs.len() == 1);

    harness.tag("carts", "1.1.0");
    harness.end("dev 1.1.0 deployment", Verdict::Pass);
    harness.end("dev 1.1.0 evaluation", Verdict::Pass);
    let trigger =
        Trigger { service: "carts".to_owned(), version: harness.runs[&2].target_version(), ..Trigger::default() };
    harness.machine.start(&trigger, "dev", &Sequence::of_one_task("rollback"));
    harness.settle();
    harness.end("dev 1.1.0 rollback", Verdict::Pass);
    assert_eq!([&harness.runs[&3].message, &harness.runs[&4].message], ["1.1.0 was rolled back in dev"; 2]);
}

#[test]
fn a_delay_before_a_deployment_holds_no_rollback_up() {
    let undo = sequence("undo", &["dev.delivery result fail"], "rollback");
    let mut harness = Harness::new(vec![("dev", vec![sequence("delivery", &[], "deployment+1h approval"), undo])]);
    harness.tag("carts", "1.0.0");
    harness.pass_time(3600);
    harness.end("dev 1.0.0 deployment", Verdict::Pass);
    harness.tag("carts", "2.0.0");
    harness.end("dev 1.0.0 approval", Verdict::Fail);
    assert_eq!(harness.summary(), ["dev 1.0.0 rollback"]);
}

#[test]
fn a_loop_ends() {
    let mut harness = Harness::new(vec![(
        "dev",
        vec![sequence("delivery", &[], "a"), sequence("again", &["dev.delivery", "dev.again"], "b")],
    )]);
    harness.tag("carts", "1.0.0");
    while let Some((run, task)) = harness.running().pop() {
        harness.complete(&run, &task, Verdict::Pass);
        harness.crash();
    }
    assert_eq!(harness.runs.len(), 1 + MAX_ROUNDS);
    assert!(harness.runs.values().last().unwrap().message.contains("ends the loop"));
}
