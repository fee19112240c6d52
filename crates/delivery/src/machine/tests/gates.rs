//! What a version must have passed before it moves on.

use super::*;
use crate::history::{Approver, WaitState};

pub(super) const VERSION: &str = "1.0.0";

/// Builds the stages `dev`, then `eu` and `us`, and then `prod`, which has these triggers.
pub(super) fn regions(triggers: &[&str], tasks: &str) -> Harness {
    Harness::new(vec![
        ("dev", vec![sequence("delivery", &[], "deployment")]),
        ("eu", vec![sequence("delivery", &["dev.delivery"], "deployment")]),
        ("us", vec![sequence("delivery", &["dev.delivery"], "deployment")]),
        ("prod", vec![sequence("delivery", triggers, tasks)]),
    ])
}

/// The version has passed in `dev`, and is being deployed in both regions.
pub(super) fn in_both_regions(tasks: &str) -> Harness {
    let mut harness = regions(&["eu.delivery", "us.delivery"], tasks);
    harness.tag("carts", VERSION);
    harness.deployed("dev", Verdict::Pass);
    harness
}

impl Harness {
    #[track_caller]
    pub(super) fn deployed(&mut self, stage: &str, result: Verdict) {
        self.end(&format!("{stage} {VERSION} deployment"), result);
    }

    pub(super) fn runs_in(&self, stage: &str) -> Vec<&Run> {
        self.runs.values().filter(|run| run.stage == stage).collect()
    }

    #[track_caller]
    pub(super) fn only_run_in(&self, stage: &str) -> &Run {
        let runs = self.runs_in(stage);
        assert_eq!(runs.len(), 1, "{runs:#?}");
        runs[0]
    }

    fn start_with(&mut self, stage: &str, sequence: &Sequence, cause: Cause) -> i64 {
        let trigger = Trigger {
            context: uuid(&[&self.events.len().to_string()]),
            service: "carts".to_owned(),
            version: Version { name: VERSION.to_owned(), commit: None },
            cause,
            ..Trigger::default()
        };
        let number = self.machine.start(&trigger, stage, sequence);
        self.settle();
        number
    }

    /// Starts a delivery as `towpath deploy --stage` does.
    pub(super) fn deploy(&mut self, stage: &str, only: bool) -> i64 {
        let sequence = self.rules.shipyard.sequence(stage, "delivery").unwrap();
        self.start_with(stage, &sequence, Cause { only, asked: Some(self.machine.now), ..Cause::default() })
    }
}

#[test]
fn a_sequence_waits_for_all_of_its_triggers_across_a_restart_and_starts_once() {
    let mut harness = in_both_regions("deployment");
    harness.deployed("eu", Verdict::Warning);
    harness.crash();
    harness.pass_time(60);
    assert_eq!(harness.only_run_in("prod").message, "waiting for 1.0.0 to pass us.delivery");
    harness.deployed("us", Verdict::Pass);
    assert_eq!(harness.summary(), ["prod 1.0.0 deployment"]);
    assert_eq!(harness.only_run_in("prod").incoming, Some(Verdict::Warning));
}

#[test]
fn with_wait_for_any_each_trigger_starts_a_run() {
    let mut harness = in_both_regions("approval");
    harness.rules.shipyard.spec.stages[3].sequences[0].wait_for = serde_json::from_value(json!("any")).unwrap();
    harness.deployed("eu", Verdict::Pass);
    assert_eq!(harness.only_run_in("prod").state, RunState::WaitingForApproval);
    harness.deployed("us", Verdict::Pass);
    assert_eq!(harness.runs_in("prod").len(), 2);
}

#[test]
fn a_failure_ends_the_wait_whether_it_comes_first_or_last_and_a_rerun_can_make_up_for_it() {
    for order in [["eu", "us"], ["us", "eu"]] {
        let mut harness = in_both_regions("deployment");
        for stage in order {
            harness.deployed(stage, if stage == "us" { Verdict::Fail } else { Verdict::Pass });
        }
        let run = harness.only_run_in("prod");
        assert_eq!(run.state, RunState::Aborted);
        assert!(run.message.starts_with("delivery failed in us"), "{}", run.message);

        harness.crash();
        harness.deploy("us", false);
        harness.deployed("us", Verdict::Pass);
        assert_eq!(harness.summary(), ["prod 1.0.0 deployment"]);
    }
}

#[test]
fn an_aborted_or_superseded_upstream_run_ends_the_wait_with_its_reason() {
    let mut harness = in_both_regions("deployment");
    harness.deployed("eu", Verdict::Pass);
    let task = harness.only_run_in("us").tasks[0].id.clone();
    harness.machine.report(&task, Report::Done(Box::new(Outcome::new(End::Superseded, "the stage has 2.0.0"))));
    harness.settle();
    let message = &harness.only_run_in("prod").message;
    assert!(message.starts_with("delivery was aborted in us") && message.ends_with("has 2.0.0"), "{message}");
}

#[test]
fn a_failure_further_upstream_ends_the_wait() {
    let mut harness = Harness::new(vec![
        ("eu", vec![sequence("delivery", &[], "deployment")]),
        ("qa", vec![sequence("delivery", &[], "deployment")]),
        ("us", vec![sequence("delivery", &["qa.delivery"], "deployment")]),
        ("prod", vec![sequence("delivery", &["eu.delivery", "us.delivery"], "deployment")]),
    ]);
    harness.tag("carts", VERSION);
    harness.deployed("eu", Verdict::Pass);
    assert_eq!(harness.only_run_in("prod").state, RunState::WaitingForUpstream);
    harness.deployed("qa", Verdict::Fail);
    assert!(harness.only_run_in("prod").message.starts_with("delivery failed in qa"));
}

#[test]
fn results_count_whoever_started_their_runs_and_a_rerun_is_waited_for() {
    let mut harness = regions(&["eu.delivery", "us.delivery"], "deployment");
    harness.deploy("us", true);
    harness.deployed("us", Verdict::Pass);
    harness.deploy("us", true);
    harness.deploy("eu", false);
    harness.deployed("eu", Verdict::Pass);
    assert_eq!(harness.only_run_in("prod").state, RunState::WaitingForUpstream);
    harness.deployed("us", Verdict::Pass);
    assert_eq!(harness.summary(), ["prod 1.0.0 deployment"]);
}

#[test]
fn a_stage_that_the_service_skips_counts_as_passed() {
    let cause = || Cause { stages: Some(["dev", "eu", "prod"].map(str::to_owned).into()), ..Cause::default() };
    for first in ["dev", "eu"] {
        let mut harness = regions(&["eu.delivery", "us.delivery deployment.result pass"], "deployment");
        harness.start_with(first, &harness.rules.shipyard.sequence(first, "delivery").unwrap(), cause());
        if first == "dev" {
            harness.deployed("dev", Verdict::Pass);
        }
        assert_eq!(harness.summary(), ["eu 1.0.0 deployment"]);
        harness.deployed("eu", Verdict::Pass);
        assert_eq!(harness.only_run_in("prod").state, RunState::Running);
    }
}

#[test]
fn a_result_that_no_selector_takes_ends_the_wait() {
    let mut harness = regions(&["eu.delivery", "us.delivery result pass"], "deployment");
    harness.tag("carts", VERSION);
    harness.deployed("dev", Verdict::Pass);
    harness.deployed("eu", Verdict::Pass);
    harness.deployed("us", Verdict::Warning);
    assert!(harness.only_run_in("prod").message.starts_with("us.delivery ended with `warning`"));
}

#[test]
fn a_trigger_on_a_failure_starts_the_sequence_by_itself() {
    let mut harness = regions(&["eu.delivery", "us.delivery", "dev.delivery result fail"], "other");
    harness.tag("carts", VERSION);
    harness.deployed("dev", Verdict::Fail);
    assert_eq!(harness.summary(), ["prod 1.0.0 other"]);
}

#[test]
fn a_wait_that_a_person_aborts_or_bypasses_does_not_start_again() {
    for is_bypassed in [false, true] {
        let mut harness = in_both_regions("deployment");
        harness.deployed("eu", Verdict::Pass);
        let number = harness.only_run_in("prod").number;
        if is_bypassed {
            harness.machine.bypass_wait(number, "ann", &harness.rules);
            harness.settle();
            harness.deployed("prod", Verdict::Pass);
            assert_eq!(harness.only_run_in("prod").wait_state(), Some(WaitState::Bypassed));
        } else {
            harness.machine.control(number, Control::Abort, "ann");
        }
        harness.deployed("us", Verdict::Pass);
        assert!(!harness.only_run_in("prod").is_open());
    }
}

#[test]
fn a_pass_from_before_results_were_kept_still_counts() {
    let mut harness = in_both_regions("deployment");
    harness.deployed("eu", Verdict::Pass);
    harness.runs.retain(|_, run| run.stage != "prod");
    for record in harness.stage_records.values_mut() {
        record.results.clear();
    }
    harness.crash();
    harness.deployed("us", Verdict::Pass);
    assert_eq!(harness.summary(), ["prod 1.0.0 deployment"]);
}

#[test]
fn a_second_run_that_fails_in_any_earlier_stage_withdraws_the_approval() {
    for stage in ["dev", "eu", "us"] {
        let mut harness = in_both_regions("approval deployment");
        harness.deployed("eu", Verdict::Pass);
        harness.deployed("us", Verdict::Pass);
        let rerun = harness.deploy(stage, true);
        harness.machine.control(rerun, Control::Abort, "ann");
        harness.deploy(stage, true);
        assert_eq!(harness.only_run_in("prod").state, RunState::WaitingForApproval);

        harness.deployed(stage, Verdict::Fail);
        let run = harness.only_run_in("prod");
        assert_eq!(run.state, RunState::Aborted);
        assert!(run.message.starts_with(&format!("delivery failed in {stage}")), "{}", run.message);
        assert!(!harness.stage_records[&ServiceId::new(stage, "carts")].is_good(VERSION));
    }
}

#[test]
fn a_failure_also_stops_the_runs_that_start_after_it() {
    let mut harness = regions(&["eu.delivery"], "deployment");
    harness.tag("carts", VERSION);
    harness.deployed("dev", Verdict::Pass);
    harness.start_with("dev", &Sequence::of_one_task("evaluation"), Cause::default());
    harness.end("dev 1.0.0 evaluation", Verdict::Fail);
    harness.deployed("eu", Verdict::Pass);
    assert!(harness.only_run_in("prod").message.starts_with("evaluation failed in dev"));
}

#[test]
fn a_request_overrides_a_newer_version_only_where_the_asker_may_deploy() {
    let mut harness = regions(&["eu.delivery"], "approval");
    harness.tag("carts", "2.0.0");
    for stage in ["dev", "eu", "us"] {
        harness.end(&format!("{stage} 2.0.0 deployment"), Verdict::Pass);
    }
    let permitted = Some(vec!["dev".to_owned(), "eu".to_owned()]);
    let cause = Cause { asked: Some(harness.machine.now), permitted, ..Cause::default() };
    harness.start_with("dev", &harness.rules.shipyard.sequence("dev", "delivery").unwrap(), cause);
    harness.deployed("dev", Verdict::Pass);
    assert_eq!(harness.summary(), ["prod 2.0.0 approval", "eu 1.0.0 deployment"]);
}

#[test]
fn a_task_that_nothing_can_run_fails() {
    for (task, seconds) in [("test", 0), ("scan", 30)] {
        let mut harness = Harness::new(vec![("dev", vec![sequence("delivery", &[], &format!("{task} deployment"))])]);
        harness.rules.unanswered.push(task);
        harness.tag("carts", VERSION);
        harness.pass_time(seconds);
        let run = harness.only_run_in("dev");
        assert_eq!(run.result, Some(Verdict::Fail));
        assert!(run.message.contains("nothing runs it"), "{}", run.message);
    }
}

#[test]
fn two_approvals_must_come_from_two_people() {
    let decider = |name: &str, identities: &[&str]| Decider {
        approver: Approver { name: name.to_owned(), identities: identities.iter().map(|id| id.to_string()).collect() },
        needs_second: true,
    };
    let yes = || TaskAnswer::Finished { result: Verdict::Pass, message: String::new(), data: Map::new() };
    let mut harness = Harness::new(vec![("prod", vec![sequence("delivery", &[], "approval deployment")])]);
    harness.tag("carts", VERSION);
    let task = harness.only_run_in("prod").tasks[0].id.clone();
    harness.machine.decide(&task, &decider("ann", &["ann"]), yes()).unwrap();
    harness.settle();
    harness.crash();
    assert!(harness.machine.decide(&task, &decider("her token", &["ann", "her token"]), yes()).is_err());
    assert_eq!(harness.summary(), ["prod 1.0.0 approval"]);
    harness.machine.decide(&task, &decider("bob", &["bob"]), yes()).unwrap();
    harness.settle();
    assert_eq!(harness.only_run_in("prod").tasks[0].message, "approved by ann and bob");
}
