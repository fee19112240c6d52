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
