//! Tests of sequences with several triggers, where the branches before them are uneven.

use super::gates::*;
use super::*;

fn stage<'a>(name: &'a str, triggers: &[&str], tasks: &str) -> (&'a str, Vec<Value>) {
    (name, vec![sequence("delivery", triggers, tasks)])
}

#[test]
fn a_second_failure_in_any_branch_before_a_wait_withdraws_the_approval() {
    for failing in ["a", "b"] {
        let mut harness = Harness::new(vec![
            stage("a", &[], "deployment"),
            stage("b", &[], "deployment"),
            stage("eu", &["a.delivery"], "deployment"),
            stage("us", &["b.delivery"], "deployment"),
            stage("prod", &["eu.delivery", "us.delivery"], "approval deployment"),
        ]);
        harness.tag("carts", VERSION);
        for passing in ["a", "b", "eu", "us"] {
            harness.deployed(passing, Verdict::Pass);
        }
        harness.crash();
        assert_eq!(harness.machine.relying_on(&ServiceId::new(failing, "carts"), VERSION).len(), 1);
        harness.deploy(failing, true);
        harness.deployed(failing, Verdict::Fail);
        let message = &harness.only_run_in("prod").message;
        assert!(message.starts_with(&format!("delivery failed in {failing}")), "{message}");
    }
}

#[test]
fn runs_that_the_first_release_started_on_one_trigger_each_become_one_that_waits() {
    for has_us_passed in [false, true] {
        let mut harness = in_both_regions("approval deployment");
        let wait_for = |word: &str| serde_json::from_value(json!(word)).unwrap();
        harness.rules.shipyard.spec.stages[3].sequences[0].wait_for = wait_for("any");
        harness.deployed("eu", Verdict::Pass);
        if has_us_passed {
            harness.deployed("us", Verdict::Pass);
        }
        harness.rules.shipyard.spec.stages[3].sequences[0].wait_for = wait_for("all");
        harness.machine.add_missing_waits(&harness.rules);
        harness.settle();
        if !has_us_passed {
            assert_eq!(harness.only_run_in("prod").state, RunState::WaitingForUpstream);
            harness.deployed("us", Verdict::Pass);
        }
        assert_eq!(harness.summary(), ["prod 1.0.0 approval"]);
        assert_eq!(harness.runs_in("prod")[0].state, RunState::WaitingForApproval);
    }
}

#[test]
fn the_wait_for_a_sequence_that_no_trigger_has_started_ends() {
    for (awaited, result) in
        [("us.delivery", Verdict::Warning), ("ap.delivery", Verdict::Warning), ("ap.delivery", Verdict::Pass)]
    {
        let mut harness = Harness::new(vec![
            stage("dev", &[], "deployment"),
            stage("eu", &["dev.delivery"], "deployment"),
            stage("us", &["dev.delivery result pass"], "deployment"),
            stage("ap", &["us.delivery"], "deployment"),
            stage("prod", &["eu.delivery", awaited], "deployment"),
        ]);
        harness.tag("carts", VERSION);
        harness.deployed("dev", result);
        harness.deployed("eu", Verdict::Pass);
        let run = harness.only_run_in("prod");
        assert_eq!(run.is_open(), result == Verdict::Pass);
        assert!(
            run.is_open() || run.message.starts_with("us.delivery was not started: dev.delivery ended with `warning`")
        );
    }
}

#[test]
fn one_failed_branch_aborts_one_run_however_many_others_pass() {
    let mut harness = Harness::new(vec![
        stage("eu", &[], "deployment"),
        stage("us", &[], "deployment"),
        stage("ap", &[], "deployment"),
        stage("prod", &["eu.delivery", "us.delivery", "ap.delivery"], "deployment"),
    ]);
    harness.tag("carts", VERSION);
    harness.deployed("us", Verdict::Fail);
    harness.deployed("eu", Verdict::Pass);
    harness.deployed("ap", Verdict::Pass);
    assert_eq!(harness.only_run_in("prod").state, RunState::Aborted);

    harness.deploy("us", false);
    harness.deployed("us", Verdict::Pass);
    assert_eq!(harness.summary(), ["prod 1.0.0 deployment"]);
}

#[test]
fn a_run_does_not_repeat_the_advice_of_an_aborted_upstream_run() {
    let mut harness = in_both_regions("deployment");
    harness.deployed("eu", Verdict::Pass);
    let us = harness.only_run_in("us").clone();
    let pinned = Report::Pinned { effect: Effect::Live, version: us.target_version(), commit: None };
    harness.machine.report(&us.tasks[0].id, pinned);
    harness.machine.control(us.number, Control::Abort, "ann");
    harness.settle();
    assert!(harness.only_run_in("us").message.contains("what it pinned stays"));
    assert!(harness.only_run_in("prod").message.ends_with("aborted by ann"));
}
