//! What the log of a Pod that `towpath-start` runs says: what it waits for, or how it failed.

use std::collections::BTreeSet;

use serde_json::Value;

use towpath_core::object::{Object, each_string};
use towpath_core::redact::Redactor;
use towpath_kube::{Cluster, Resource};
use towpath_start::workflow::{COMMAND_LABEL, LOG_PREFIX, SERVICE_LABEL, WAITING};

const LINES_READ: usize = 20;
const MAX_BYTES: usize = 64 << 10;
const LINES_SHOWN: usize = 8;
const MAX_LINE_LENGTH: usize = 140;

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    let is_started_by_us = pod.label(SERVICE_LABEL).or(pod.label(COMMAND_LABEL)).is_some();
    let statuses = if is_started_by_us { pod.items("/status/containerStatuses") } else { &[] };
    statuses.iter()
}

async fn log(cluster: &Cluster, pod: &Value, container: &Value) -> Option<String> {
    let id = Resource::pods().id(pod.namespace(), pod.name());
    let log = cluster.log(&id, container.text("/name"), MAX_BYTES, Some(LINES_READ)).await.ok()?;
    Some(String::from_utf8_lossy(&log).into_owned())
}

/// As `waiting for …`.
pub async fn awaited(cluster: &Cluster, pod: &Value) -> Option<String> {
    // A Job's container has no probe to say that it has not started.
    let may_wait = |container: &&Value| container["started"] != true || pod.label(COMMAND_LABEL).is_some();
    for container in containers(pod).filter(|container| container.at("/state/running").is_object()).filter(may_wait) {
        let log = log(cluster, pod, container).await?;
        let last = log.lines().rev().find_map(|line| line.strip_prefix(LOG_PREFIX));
        if let Some(last) = last.filter(|last| last.starts_with(WAITING)) {
            return Some(format!("{last:.500}"));
        }
    }
    None
}

/// Returns the end of a failed container's log, on one line. It returns `None` if the container's secrets cannot be
/// read, since they could then not be masked.
pub async fn last_words(cluster: &Cluster, pod: &Value) -> Option<String> {
    let has_failed = |state: &Value| state.number("/terminated/exitCode").is_some_and(|code| code != 0);
    let is_down = |container: &&Value| {
        has_failed(&container["state"])
            || (container["state"]["waiting"].is_object() && has_failed(&container["lastState"]))
    };
    let mut log = log(cluster, pod, containers(pod).find(is_down)?).await?;
    if log.len() >= MAX_BYTES {
        // The limit may have cut a secret in two.
        log.truncate(log.rfind('\n').unwrap_or(0));
    }
    let mut redactor = Redactor::default();
    let mut secrets = Vec::new();
    for name in secret_names(&pod["spec"]) {
        let id = Resource::secrets().id(pod.namespace(), name);
        secrets.extend(cluster.get(&Resource::secrets(), &id).await.ok()?);
    }
    for value in secrets.iter().flat_map(|secret| secret.secret_data().into_values()) {
        let text = String::from_utf8_lossy(&value);
        redactor.learn_lines(&text);
        let list: Value = serde_json::from_str(&text).unwrap_or_default();
        each_string(&list, &mut |item| redactor.learn_lines(item));
    }
    let log = secrets.iter().fold(redactor.excerpt(&log), |log, secret| redactor.text_about(secret, &log));
    let is_progress = |line: &str| line.strip_prefix(LOG_PREFIX).is_some_and(|said| said.starts_with(WAITING));
    let lines: Vec<&str> = log.lines().map(str::trim).filter(|line| !line.is_empty() && !is_progress(line)).collect();
    let printable = |line: &&str| line.chars().filter(|letter| !letter.is_control()).take(MAX_LINE_LENGTH).collect();
    let shown: Vec<String> = lines[lines.len().saturating_sub(LINES_SHOWN)..].iter().map(printable).collect();
    (!shown.is_empty()).then(|| shown.join(" | "))
}

fn secret_names(value: &Value) -> BTreeSet<&str> {
    let own =
        ["/secret/name", "/secret/secretName", "/secretKeyRef/name", "/secretRef/name"].map(|field| value.text(field));
    let inner = value.entries("").map(|(_, inner)| inner).chain(value.items("")).flat_map(secret_names);
    own.into_iter().filter(|name| !name.is_empty()).chain(inner).collect()
}
