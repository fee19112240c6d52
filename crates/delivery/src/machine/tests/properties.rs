//! A seeded property test: random shipyards under random tags, results, commands, freezes and crashes.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Input {
    Tag(usize, u8),
    Complete(usize, Verdict),
    Control(usize, u8),
    Wait(u64),
    Freeze,
    Crash,
}

fn any_input() -> impl Strategy<Value = Input> {
    let verdict =
        prop::sample::select(vec![Verdict::Pass, Verdict::Pass, Verdict::Pass, Verdict::Warning, Verdict::Fail]);
    prop_oneof![
        3 => (0..2_usize, 0..9_u8).prop_map(|(service, version)| Input::Tag(service, version)),
        12 => (any::<usize>(), verdict).prop_map(|(which, verdict)| Input::Complete(which, verdict)),
        2 => (any::<usize>(), 0..3_u8).prop_map(|(which, control)| Input::Control(which, control)),
        2 => (0..700_u64).prop_map(Input::Wait),
        1 => Just(Input::Freeze),
        2 => Just(Input::Crash),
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
    fn apply(&mut self, step: Input) {
        let open: Vec<i64> = self.machine.open_runs().map(|run| run.number).collect();
        match step {
            Input::Tag(service, version) => self.tag(["carts", "orders"][service], &format!("1.{version}.0")),
            Input::Complete(which, verdict) if !self.running().is_empty() => {
                let (run, task) = self.running().remove(which % self.running().len());
                self.complete(&run, &task, verdict);
            }
            Input::Control(which, control) if !open.is_empty() => {
                self.machine.control(
                    open[which % open.len()],
                    [Control::Pause, Control::Resume, Control::Abort][control as usize],
                    "x",
                );
                self.settle();
            }
            Input::Wait(seconds) => self.pass_time(seconds),
            Input::Freeze => self.rules.frozen_until = self.machine.now + Duration::from_secs(500),
            _ => self.crash(),
        }
    }

    fn check(&self, started: &mut HashSet<String>) {
        let mut busy = HashSet::new();
        for (run, task) in self.running().into_iter().filter(|(_, task)| task.kind() != TaskKind::Approval) {
            assert!(busy.insert(run.service_id()), "two tasks at once in {}", run.service_id());
            if started.insert(task.id.clone()) && task.kind() == TaskKind::Deployment {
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
    fn whatever_happens_the_rules_hold_and_every_run_ends(stages in any_shipyard(), inputs in prop::collection::vec(any_input(), 1..50)) {
        let mut harness = Harness::new(stages);
        let mut started = HashSet::new();
        for step in inputs {
            harness.apply(step);
            harness.check(&mut started);
        }
        for _ in 0..5000 {
            let open: Vec<i64> = harness.machine.open_runs().map(|run| run.number).collect();
            if open.is_empty() {
                break;
            }
            for number in &open {
                harness.machine.control(*number, Control::Resume, "x");
            }
            // A sequence that a selector has passed over never runs, so only a person ends the wait for it.
            if harness.machine.open_runs().all(|run| run.state == RunState::WaitingForUpstream) {
                harness.machine.control(open[0], Control::Abort, "x");
            }
            harness.apply(if harness.running().is_empty() { Input::Wait(500) } else { Input::Complete(0, Verdict::Pass) });
        }
        prop_assert!(harness.runs.values().all(|run| !run.is_open()));
        let tasks = harness.runs.values().flat_map(|run| &run.tasks);
        let starts = harness.events.iter().filter(|event| event.kind == "task.started").count();
        prop_assert_eq!(starts, tasks.filter(|task| task.started.is_some() && task.kind() != TaskKind::Approval).count());
    }
}
