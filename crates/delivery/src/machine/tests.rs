mod gates;
mod several_triggers;

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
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
        (now < self.frozen_until).then(|| (self.frozen_until, String::new()))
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

/// A machine, with a stand-in for the database and a log of every task that was started.
struct Harness {
    rules: FakeRules,
    machine: Machine,
    runs: BTreeMap<i64, Run>,
    stage_records: HashMap<ServiceId, StageRecord>,
    events: Vec<Event>,
}

/// `tasks` are names with spaces between. A trigger is `EVENT` or `EVENT KEY VALUE`.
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

    fn settle(&mut self) {
        self.machine.advance(&self.rules);
        let changes = self.machine.take_changes();
        self.runs.extend(changes.runs.into_iter().map(|run| (run.number, run)));
        self.stage_records.extend(changes.stage_records);
        self.events.extend(changes.events);
    }

    fn crash(&mut self) {
        let (runs, stage_records) =
            (self.runs.values().cloned().collect(), self.stage_records.clone().into_iter().collect());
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
        let effect = match task.name.as_str() {
            "deployment" => Some((Effect::Live, run.target_version())),
            "rollback" => Some((Effect::RolledBack, Version::default())),
            _ => None,
        };
        self.rules.pins.extend(effect.iter().map(|(_, version)| (run.service_id(), vec![version.name.clone()])));
        effect.into_iter().for_each(|(effect, version)| {
            self.machine.report(&task.id, Report::Pinned { effect, version, commit: None })
        });
        match is_run_by_towpath(task) {
            true => self.machine.report(&task.id, Report::Done(Box::new(Outcome::new(End::With(result), "")))),
            false => {
                let answer = TaskAnswer::Finished { result, message: String::new(), data: Map::new() };
                self.machine.answer(&task.id, "someone", answer).unwrap();
            }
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
    ["1.0.0", "2.0.0"].into_iter().for_each(|version| harness.tag("carts", version));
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
    ["deployment", "evaluation"].into_iter().for_each(|task| harness.end(&format!("dev 1.1.0 {task}"), Verdict::Pass));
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

#[derive(Clone, Debug)]
enum Move {
    Tag(usize, u8),
    Complete(usize, Verdict),
    Control(usize, u8),
    Wait(u64),
    Freeze,
    Crash,
}

fn any_move() -> impl Strategy<Value = Move> {
    let verdict =
        prop::sample::select(vec![Verdict::Pass, Verdict::Pass, Verdict::Pass, Verdict::Warning, Verdict::Fail]);
    prop_oneof![
        3 => (0..2_usize, 0..9_u8).prop_map(|(service, version)| Move::Tag(service, version)),
        12 => (any::<usize>(), verdict).prop_map(|(which, verdict)| Move::Complete(which, verdict)),
        2 => (any::<usize>(), 0..3_u8).prop_map(|(which, control)| Move::Control(which, control)),
        2 => (0..700_u64).prop_map(Move::Wait),
        1 => Just(Move::Freeze),
        2 => Just(Move::Crash),
    ]
}

fn any_shipyard() -> impl Strategy<Value = Vec<(&'static str, Vec<Value>)>> {
    let stage = |name: &'static str, is_first: bool| {
        let tasks =
            prop::collection::vec(prop::sample::select(vec!["approval", "test+30s", "evaluation", "other"]), 0..3);
        let events =
            prop::sample::select(vec!["a.delivery", "b.delivery", "c.delivery", "a.delivery result pass", "b.undo"]);
        (tasks, 0..3_usize, prop::collection::vec(events, 1..3)).prop_map(move |(mut tasks, place, triggers)| {
            tasks.insert(place.min(tasks.len()), "deployment");
            let undone = [format!("{name}.delivery result fail"), format!("{name}.undo result fail")];
            let delivery = sequence("delivery", if is_first { &[] } else { &triggers }, &tasks.join(" "));
            (name, vec![delivery, sequence("undo", &[&undone[0], &undone[1]], "rollback")])
        })
    };
    vec![stage("a", true), stage("b", false), stage("c", false)]
}

impl Harness {
    fn make(&mut self, step: Move) {
        let open: Vec<i64> = self.machine.open_runs().map(|run| run.number).collect();
        match step {
            Move::Tag(service, version) => self.tag(["carts", "orders"][service], &format!("1.{version}.0")),
            Move::Complete(which, verdict) if !self.running().is_empty() => {
                let (run, task) = self.running().remove(which % self.running().len());
                self.complete(&run, &task, verdict);
            }
            Move::Control(which, control) if !open.is_empty() => {
                self.machine.control(
                    open[which % open.len()],
                    [Control::Pause, Control::Resume, Control::Abort][control as usize],
                    "x",
                );
                self.settle();
            }
            Move::Wait(seconds) => self.pass_time(seconds),
            Move::Freeze => self.rules.frozen_until = self.machine.now + Duration::from_secs(500),
            _ => self.crash(),
        }
    }

    fn check(&self, started: &mut HashSet<String>) {
        let mut busy = HashSet::new();
        for (run, task) in self.running().into_iter().filter(|(_, task)| task.name != "approval") {
            assert!(busy.insert(run.service_id()), "two tasks at once in {}", run.service_id());
            if started.insert(task.id.clone()) && task.name == "deployment" {
                let stage_record = &self.stage_records[&run.service_id()];
                let is_older = |entry: &crate::history::DatedVersion| {
                    self.rules.order(&run.target_version(), &entry.version) == Some(Ordering::Less)
                };
                assert!(
                    !stage_record.good_passes().next().is_some_and(is_older),
                    "{} overtook a newer version",
                    run.version
                );
                assert!(
                    stage_record.rolled_back.iter().all(|entry| entry.version.name != run.version),
                    "{} came back",
                    run.version
                );
                assert!(self.machine.now >= self.rules.frozen_until && run.paused_by.is_none());
            }
        }
        for run in self.runs.values() {
            let holds_it_up = |other: &Run| other.has_turn && other.service_id() == run.service_id();
            assert!(run.state != RunState::Queued || self.runs.values().any(holds_it_up), "{run:#?} waits for nothing");
            let parent = self.runs.values().find(|other| Some(&other.id) == run.triggered_by.as_ref());
            assert!(
                parent.is_none_or(|parent| parent.result.is_some() && !(parent.is_rollback() && run.is_rollback()))
            );
            assert!(run.tasks.is_sorted_by_key(|task| (task.state == TaskState::Pending, task.started)));
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_happens_the_rules_hold_and_every_run_ends(stages in any_shipyard(), moves in prop::collection::vec(any_move(), 1..50)) {
        let (mut harness, mut started) = (Harness::new(stages), HashSet::new());
        for step in moves {
            harness.make(step);
            harness.check(&mut started);
        }
        for _ in 0..5000 {
            let open: Vec<i64> = harness.machine.open_runs().map(|run| run.number).collect();
            if open.is_empty() {
                break;
            }
            open.iter().for_each(|number| harness.machine.control(*number, Control::Resume, "x"));
            // A sequence that a selector has passed over never runs, so only a person ends the wait for it.
            if harness.machine.open_runs().all(|run| run.state == RunState::WaitingForUpstream) {
                harness.machine.control(open[0], Control::Abort, "x");
            }
            harness.make(if harness.running().is_empty() { Move::Wait(500) } else { Move::Complete(0, Verdict::Pass) });
        }
        prop_assert!(harness.runs.values().all(|run| !run.is_open()));
        let tasks = harness.runs.values().flat_map(|run| &run.tasks);
        let starts = harness.events.iter().filter(|event| event.kind == "task.started").count();
        prop_assert_eq!(starts, tasks.filter(|task| task.started.is_some() && task.name != "approval").count());
    }
}
