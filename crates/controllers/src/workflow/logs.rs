//! A run's logs: bounded and masked, and read alike from a Pod and from the archive.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::Utc;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::step_inputs::StepInputs;
use super::{RunContext, container};
use towpath_core::object::ObjectId;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_crds::{ARTIFACT_MARK, RunPhase, StepAttempt, WorkflowStatus};
use towpath_io::log_store::LogStore;
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Resource};

const HEAD_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 64 << 10;
/// More than a node keeps of one container's log, unless it is told otherwise.
const MAX_READ_BYTES: usize = 16 << 20;
const LAST_LINES: usize = 5;
const MAX_PAGE_BYTES: usize = 2 << 20;
/// How long a node that does not answer is asked for the log of an attempt that has ended.
const LOG_FETCH_TIMEOUT: Duration = Duration::from_secs(60);
/// In a cursor, this marks an attempt whose log has been read to its end.
const DONE: &str = "x";

/// The whole lines within the head. Only an ended log's last line is whole without its line break.
fn head(raw: &[u8], has_ended: bool) -> &[u8] {
    if has_ended && raw.len() < HEAD_BYTES {
        return raw;
    }
    let last_break = raw[..raw.len().min(HEAD_BYTES)].iter().rposition(|byte| *byte == b'\n');
    &raw[..last_break.map_or(0, |position| position + 1)]
}

fn without_artifacts(raw: &[u8]) -> String {
    String::from_utf8_lossy(raw)
        .lines()
        .filter(|line| !line.starts_with(ARTIFACT_MARK))
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// Returns the head and the tail of a log. The log is masked before it is cut, since a secret may span several lines.
fn bounded(raw: &[u8], redactor: &Redactor) -> String {
    let masked = redactor.text(&without_artifacts(raw));
    let (first, rest) = masked.split_at(head(masked.as_bytes(), true).len());
    let start = match rest.len().checked_sub(TAIL_BYTES) {
        Some(start) => {
            rest.as_bytes()[start..].iter().position(|byte| *byte == b'\n').map_or(rest.len(), |end| start + end + 1)
        }
        None => 0,
    };
    let gap = if start > 0 {
        format!("[the log is over {} MiB, and its middle is left out]\n", HEAD_BYTES >> 20)
    } else {
        String::new()
    };
    format!("{first}{gap}{}", &rest[start..])
}

fn artifacts(raw: &[u8]) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(raw);
    STANDARD
        .decode(text.lines().filter_map(|line| line.strip_prefix(ARTIFACT_MARK)).collect::<String>())
        .ok()
        .filter(|bytes| !bytes.is_empty())
}

/// Reads a step's log. It is empty for a container that has not started, or is gone.
async fn fetch(cluster: &Cluster, pod: &ObjectId, max_bytes: usize, last_lines: Option<usize>) -> Result<Vec<u8>> {
    match cluster.log(pod, container::NAME, max_bytes, last_lines).await {
        Err(error) if error.is(400) || error.is(404) => Ok(Vec::new()),
        read => read.map_err(|error| error.while_trying(format_args!("read the log of {pod}"))),
    }
}

async fn fetch_whole(cluster: &Cluster, pod: &ObjectId) -> Result<Vec<u8>> {
    let mut raw = fetch(cluster, pod, MAX_READ_BYTES, None).await?;
    if raw.len() >= MAX_READ_BYTES {
        raw.truncate(raw.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        raw.extend(head(&fetch(cluster, pod, HEAD_BYTES, Some(2000)).await?, true));
    }
    Ok(raw)
}

/// Stores the log of each attempt that has ended, and masks what the attempt itself has to say.
pub(super) async fn archive(context: &RunContext<'_>, status: &mut WorkflowStatus) -> Result<()> {
    let is_due = |attempt: &StepAttempt| attempt.phase.has_ended() && attempt.log.is_none();
    if !status.attempts().any(is_due) {
        return Ok(());
    }
    let redactor = StepInputs::read(context.cluster, &context.target.namespace, &context.prefix)
        .await?
        .map(|inputs| inputs.redactor());
    for step in &mut status.steps {
        for (number, attempt) in step.attempts.iter_mut().enumerate().filter(|(_, attempt)| is_due(attempt)) {
            let pod = Resource::pods().id(&context.target.namespace, &attempt.pod);
            let raw = match &redactor {
                _ if attempt.pod.is_empty() => Ok(Vec::new()),
                Some(_) => fetch_whole(context.cluster, &pod).await,
                None => Err(Problem::new("the Secret that says what to mask is gone")),
            };
            let raw = match raw {
                Err(problem)
                    if problem.is_transient
                        && attempt.finished_at.is_some_and(|end| Utc::now() < end + LOG_FETCH_TIMEOUT) =>
                {
                    return Err(problem);
                }
                raw => raw.unwrap_or_else(|problem| format!("[the log is lost: {}]\n", problem.message).into_bytes()),
            };
            let masks = redactor.clone().unwrap_or_default();
            let (text, packed, masks) = blocking(move || (bounded(&raw, &masks), artifacts(&raw), masks)).await?;
            for value in attempt.outputs.values_mut() {
                *value = masks.text(value);
            }
            attempt.message = masks.excerpt(&attempt.message);
            let mut last: Vec<String> = text
                .lines()
                .rev()
                .filter(|line| !line.trim().is_empty())
                .take(LAST_LINES)
                .map(|line| format!("{line:.200}"))
                .collect();
            last.reverse();
            if attempt.message.starts_with("exit code") && !last.is_empty() {
                attempt.message += &format!(", after: {}", last.join(" | ").replace(char::is_control, " "));
            }
            let name = format!("{}/{}-{number}", context.prefix, step.name);
            if let Some(packed) = packed {
                attempt.artifacts = Some(context.settings.logs.put(&format!("{name}.tar.gz"), packed).await?);
            }
            attempt.log = Some(context.settings.logs.put(&format!("{name}.log"), text.into_bytes()).await?);
        }
    }
    Ok(())
}

/// The new lines of one attempt.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LogPart {
    pub step: String,
    /// From 1.
    pub attempt: usize,
    pub lines: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogPage {
    pub parts: Vec<LogPart>,
    /// The `after` of the next request.
    pub next: String,
    /// Whether more can be read at once.
    pub has_more: bool,
    pub phase: RunPhase,
    /// What the run waits for, or why it ended.
    pub message: String,
}

pub struct Reader<'a> {
    pub home: &'a Arc<Cluster>,
    pub allow_exec_plugins: bool,
    /// A server reads only its own. With none, a log is read wherever its run says that it is.
    pub store: Option<&'a LogStore>,
}

impl Reader<'_> {
    /// Returns the run's artifacts as a .tar.gz.
    pub async fn artifacts(&self, status: &WorkflowStatus) -> Result<Vec<u8>> {
        let none = || {
            Problem::new("this run has left no artifacts").hint("script targets keep what they write into artifacts/")
        };
        self.archived(status.attempts().filter_map(|attempt| attempt.artifacts.as_ref()).last().ok_or_else(none)?).await
    }

    async fn archived(&self, location: &str) -> Result<Vec<u8>> {
        self.store.cloned().unwrap_or_else(|| LogStore::holding(location)).get(location).await
    }

    /// `after` counts the lines that were read: of each attempt, with dots between, and of each step, with commas.
    pub async fn page(&self, status: &WorkflowStatus, after: &str) -> Result<LogPage> {
        let mut cursor = after.split(',');
        let mut next = Vec::new();
        let mut parts = Vec::new();
        let mut size = 0;
        let mut live = None;
        for step in &status.steps {
            let mut read = cursor.next().unwrap_or("").split('.');
            let mut marks = Vec::new();
            for (number, attempt) in step.attempts.iter().enumerate() {
                let mark = read.next().unwrap_or("");
                let text = match &attempt.log {
                    _ if mark == DONE || size > MAX_PAGE_BYTES => None,
                    Some(location) => Some(String::from_utf8_lossy(&self.archived(location).await?).into_owned()),
                    None if attempt.phase == RunPhase::Running => self.live(status, attempt, &mut live).await?,
                    None => None,
                };
                let Some(text) = text else {
                    marks.push(mark.to_owned());
                    continue;
                };
                let known = mark.parse().unwrap_or(0);
                let lines: Vec<String> = text.lines().skip(known).map(str::to_owned).collect();
                marks.push(if attempt.log.is_some() {
                    DONE.to_owned()
                } else {
                    known.saturating_add(lines.len()).to_string()
                });
                size += lines.iter().map(String::len).sum::<usize>();
                if !lines.is_empty() {
                    parts.push(LogPart { step: step.name.clone(), attempt: number + 1, lines });
                }
            }
            next.push(marks.join("."));
        }
        Ok(LogPage {
            parts,
            next: next.join(","),
            has_more: size > MAX_PAGE_BYTES,
            phase: status.phase,
            message: status.explanation().to_owned(),
        })
    }

    /// Reads a running attempt's log. Returns `None` if the run is being cleaned up, since the log is then being archived.
    async fn live(
        &self,
        status: &WorkflowStatus,
        attempt: &StepAttempt,
        known: &mut Option<(Arc<Cluster>, Redactor)>,
    ) -> Result<Option<String>> {
        if known.is_none() {
            let cluster = self.home.reach(status.target.kubeconfig_secret.as_deref(), self.allow_exec_plugins).await?;
            let inputs = StepInputs::read(&cluster, &status.target.namespace, &status.prefix).await?;
            *known = inputs.map(|inputs| (cluster, inputs.redactor()));
        }
        let Some((cluster, redactor)) = known.clone() else { return Ok(None) };
        let raw =
            fetch(&cluster, &Resource::pods().id(&status.target.namespace, &attempt.pod), HEAD_BYTES, None).await?;
        blocking(move || Some(redactor.excerpt(&without_artifacts(head(&raw, false))))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_of_several_lines_is_masked_where_the_head_ends_and_where_the_tail_begins() {
        let secret = "ABCD\nEFGH\nIJKL\nMNOP";
        let mut redactor = Redactor::default();
        redactor.learn_lines(secret);
        let filler = |bytes: usize| format!("{}\n", "x".repeat(bytes - 1));
        let raw =
            format!("{}{secret}\n{}{secret}\n{}", filler(HEAD_BYTES - 12), filler(TAIL_BYTES), filler(TAIL_BYTES - 12));
        let archived = bounded(raw.as_bytes(), &redactor);
        assert!(archived.contains("left out") && !archived.contains(['A', 'E', 'J', 'N']));
    }

    #[test]
    fn a_long_log_keeps_what_was_shown_live_and_its_end_and_no_secret() {
        let mut redactor = Redactor::default();
        redactor.learn("hunter2-secret");
        let raw: String = (0..100_000).map(|number| format!("line {number} has hunter2-secret\n")).collect();
        let raw = format!("{raw}{ARTIFACT_MARK}aGk=\nlast, unfinished");
        let archived = bounded(raw.as_bytes(), &redactor);
        let live = without_artifacts(head(raw.as_bytes(), false));
        let notice = archived.lines().find(|line| line.contains("left out")).unwrap();
        assert!(
            archived.starts_with(&redactor.text(&live)) && archived.len() <= HEAD_BYTES + notice.len() + TAIL_BYTES
        );
        assert!(archived.ends_with("line 99999 has ***\nlast, unfinished\n") && !archived.contains("hunter"));
        assert_eq!((archived.matches("left out").count(), artifacts(raw.as_bytes())), (1, Some(b"hi".to_vec())));
    }
}
