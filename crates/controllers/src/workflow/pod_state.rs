//! Tells from a Pod how an attempt stands, in words that name the real cause.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::Value;

use towpath_config::parse_duration;
use towpath_core::object::Object;
use towpath_core::pod::{is_pull_failure, unscheduled};
use towpath_crds::{RunPhase, Step, StepAttempt};

/// How long a Pod may stay unscheduled. An autoscaler may need that long to add a node.
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(300);
/// Kubernetes cuts a container's termination message, which carries the outputs, at this size.
const MAX_OUTPUT_BYTES: usize = 4096;
pub const DELETED: &str = "someone has deleted its Pod";
pub const OUT_OF_MEMORY: &str = "it ran out of memory; ask for more in `resources`";

pub fn container(pod: &Value) -> &Value {
    pod.items("/status/containerStatuses")
        .iter()
        .find(|found| found["name"] == super::container::NAME)
        .unwrap_or(&Value::Null)
}

pub fn attempt(pod: &Value, step: &Step, now: DateTime<Utc>) -> StepAttempt {
    let started_at = pod.created_at();
    let age = started_at.and_then(|start| (now - start).to_std().ok()).unwrap_or_default();
    let state = container(pod).at("/state");
    let timeout = step_timeout(step);
    let (mut phase, mut message) = judge(pod, state, step, age);
    // The Pod's time of creation is rounded down to the second.
    if let Some(timeout) = timeout.filter(|timeout| !phase.has_ended() && age > *timeout + Duration::from_secs(1)) {
        phase = RunPhase::Failed;
        message = timed_out(timeout, &message);
    }
    let finished_at = phase.has_ended().then(|| {
        state.text("/terminated/finishedAt").parse().ok().filter(|end| Some(*end) >= started_at).unwrap_or(now)
    });
    let exit_code = state.number("/terminated/exitCode");
    StepAttempt {
        pod: pod.name().to_owned(),
        phase,
        message,
        started_at,
        finished_at,
        exit_code,
        ..StepAttempt::default()
    }
}

pub fn step_timeout(step: &Step) -> Option<Duration> {
    parse_duration(step.timeout.as_deref()?).ok()
}

pub fn timed_out(timeout: Duration, while_waiting: &str) -> String {
    format!("timed out after {}: {while_waiting}", humantime::format_duration(timeout))
        .trim_end_matches([':', ' '])
        .to_owned()
}

fn judge(pod: &Value, state: &Value, step: &Step, age: Duration) -> (RunPhase, String) {
    let failed = |message: String| (RunPhase::Failed, message);
    let unplaced =
        unscheduled(pod).map(|found| format!("its Pod cannot be scheduled: {:.400}", found.text("/message")));
    let waits_for = state.text("/waiting/reason");
    let detail = state.text("/waiting/message");
    match (state.number("/terminated/exitCode"), state.text("/terminated/reason")) {
        (Some(0), _) => (RunPhase::Succeeded, String::new()),
        (_, "OOMKilled") => failed(match step.resources.limits.get("memory") {
            Some(limit) => format!("it ran out of memory at its limit of {limit}; raise `resources.limits.memory`"),
            None => OUT_OF_MEMORY.to_owned(),
        }),
        _ if pod.is_terminating() => failed(DELETED.to_owned()),
        _ if !pod.text("/status/reason").is_empty() && pod.text("/status/phase") == "Failed" => {
            failed(format!("its Pod ended as {}: {:.300}", pod.text("/status/reason"), pod.text("/status/message")))
        }
        (_, "StartError" | "ContainerCannotRun") => {
            failed(format!("it cannot start: {:.400}", state.text("/terminated/message")))
        }
        (Some(code), _) => failed(format!("exit code {code}")),
        _ if pod.text("/status/phase") == "Failed" => failed("its Pod failed before the step started".to_owned()),
        _ if state["running"].is_object() => (RunPhase::Running, String::new()),
        _ if is_pull_failure(waits_for) => {
            let hint = if step.image.is_some() {
                "check its name"
            } else {
                "name an `image`, or the runner with --runner-image"
            };
            failed(format!("cannot pull the image {}: {detail:.300}; {hint}", container(pod).text("/image")))
        }
        // The kubelet's view of a Secret that was just made can lag.
        _ if waits_for.ends_with("Error") && !detail.contains("not found") && !detail.contains("cache") => {
            failed(format!("it cannot start: {detail:.400}"))
        }
        _ => match unplaced {
            Some(why) if age > SCHEDULING_TIMEOUT => failed(why),
            Some(why) => (RunPhase::Pending, why),
            None if pod.text("/spec/nodeName").is_empty() => (RunPhase::Pending, "its Pod waits for a node".to_owned()),
            None => (RunPhase::Pending, "its Pod is starting".to_owned()),
        },
    }
}

/// Reads outputs from lines of `NAME=value`. Any other line fails the attempt, since a later step would otherwise go on
/// without that output.
pub fn read_outputs(attempt: &mut StepAttempt, text: &str) {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let pair = |line: &str| {
        line.split_once('=')
            .map(|(name, value)| (name.trim().to_owned(), value.to_owned()))
            .filter(|(name, _)| is_name(name))
    };
    let outputs: Option<_> = text.lines().filter(|line| !line.trim().is_empty()).map(pair).collect();
    let is_intact = text.len() < MAX_OUTPUT_BYTES && !text.contains('\0');
    match outputs {
        Some(outputs) if is_intact => {
            attempt.outputs = outputs;
            if attempt.outputs.get("result").is_some_and(|result| result.trim() == "fail") {
                attempt.phase = RunPhase::Failed;
                attempt.message = "it has put out result=fail".to_owned();
            }
        }
        _ => {
            attempt.phase = RunPhase::Failed;
            attempt.message =
                format!("$TOWPATH_OUTPUTS must hold lines of NAME=value, and under {MAX_OUTPUT_BYTES} bytes");
        }
    }
}
