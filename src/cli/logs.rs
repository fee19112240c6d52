//! The `logs` command, which reads a run's log from a server or from the cluster.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anstyle::Style;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use serde_json::{Value, json};

use super::args::{Global, Server};
use super::output::{CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use super::{Exit, Outcome, output, retry};
use towpath_controllers as controllers;
use towpath_controllers::workflow::logs::{LogPage, LogPart, Reader};
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, suggest};
use towpath_crds::{RUN_ID_LABEL, RunPhase, WorkflowStatus, is_on_request};
use towpath_kube::{Cluster, Query, Resource};
use towpath_server::api::workflows::{Artifacts, GetArtifacts, ReadLog};
use towpath_server::client::Client;
use towpath_terraform::Run;

const POLL_INTERVAL: Duration = Duration::from_millis(300);

/// Show the log of a workflow's run, of script targets, or of Terraform, live or archived
#[derive(Args)]
#[command(after_help = "Examples:\n  towpath logs 3f9a1c07be --follow\n  towpath logs database --stage production")]
pub struct Logs {
    /// The id of a run on a server; or in the cluster a service, a TerraformState or a WorkflowRun
    name: String,
    /// The service's stage
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// The object's namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Go on until the run ends, and exit with 1 if it fails
    #[arg(short, long)]
    follow: bool,
    /// Save the run's artifacts as this .tar.gz, in place of showing its log
    #[arg(long, value_name = "FILE", conflicts_with = "follow")]
    artifacts: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

impl Logs {
    pub async fn run(self, global: &Global) -> Outcome {
        let is_id = self.name.len() == 10 && self.name.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_id && self.server.is_named() {
            let client = self.server.connect().await?;
            let Some(path) = &self.artifacts else {
                return from_server(global, &client, &self.name, self.follow).await;
            };
            let Artifacts { archive } =
                client.call(&GetArtifacts { project: client.project.clone(), id: self.name.clone() }).await?;
            return save(path, decode_archive(&self.name, &archive)?).await;
        }
        let home = global.home().await?;
        let found = self.find(&home, is_id).await?;
        if found.group_kind().is_terraform_state() {
            return self.of_terraform(global, &home, &found).await;
        }
        let reader = Reader { home: &home, allow_exec_plugins: global.allow_exec_plugins, store: None };
        match &self.artifacts {
            Some(path) => save(path, reader.artifacts(&WorkflowStatus::of(&found)).await?).await,
            None => from_cluster(global, &reader, &found, self.follow).await,
        }
    }

    async fn of_terraform(&self, global: &Global, home: &Cluster, state: &Value) -> Outcome {
        if self.artifacts.is_some() {
            let problem = Problem::new(format!("{} has no artifacts, which only script targets leave", state.id()));
            return Err(problem.hint("leave out --artifacts to see its log, or name a WorkflowRun").into());
        }
        let never = || Problem::new(format!("{} has had no run", state.id())).hint("its status says why");
        let mut run = controllers::shown_run(home, state).await?.ok_or_else(never)?;
        let mut printed = 0usize;
        loop {
            let log = run.log();
            let report = run.report();
            if !global.is_json() {
                let fresh = log.text.get(printed.saturating_sub(log.start)..).unwrap_or_default();
                for line in fresh.lines() {
                    output::line(paint(PLAIN, line));
                }
                printed = log.start + log.text.len();
            }
            if report.is_some() || !self.follow {
                let errors = report.as_ref().map(|report| report.errors.clone()).unwrap_or_default();
                if global.is_json() {
                    output::json(&json!({"log": log.text, "hasEnded": report.is_some(), "errors": errors}));
                } else {
                    for error in &errors {
                        output::problem(&Problem::new(error));
                    }
                }
                return Ok(Exit::failure_if(self.follow && !errors.is_empty()));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            // A successful destroy also deletes the record of its run.
            let Some(later) = Run::read(home, run.secret.namespace(), run.secret.name()).await? else {
                return Ok(Exit::Success);
            };
            run = later;
        }
    }

    async fn find(&self, home: &Cluster, is_id: bool) -> Result<Value> {
        let query = Query::within(self.namespace.as_deref().unwrap_or(""));
        let mut all = home.objects(Resource::terraform_states()).list(&query).await?;
        all.extend(home.objects(Resource::workflow_runs()).list(&query).await?);
        for (label, wanted) in [(STAGE_LABEL, &self.stage), (PROJECT_LABEL, &self.server.project)] {
            all.retain(|object| wanted.is_none() || object.label(label) == wanted.as_deref());
        }
        all.retain(|object| !is_on_request(object) || object["status"].is_object());
        let is_named = |object: &&Value| {
            [Some(object.name()), object.label(SERVICE_LABEL), object.label(RUN_ID_LABEL)].contains(&Some(&self.name))
        };
        match all.iter().filter(is_named).collect::<Vec<_>>().as_slice() {
            [one] => Ok(Value::clone(one)),
            [] => {
                let hint = if is_id {
                    "for a run that a server keeps, pass --server".to_owned()
                } else {
                    suggest(&self.name, all.iter().map(Object::name), "states and runs")
                };
                Err(Problem::new(format!("there is no TerraformState or WorkflowRun `{}`", self.name)).hint(hint))
            }
            several => {
                let ids: Vec<_> = several.iter().map(|object| object.id()).collect();
                Err(Problem::new(format!("`{}` could be {}", self.name, list(&ids, 6)))
                    .hint("choose with --stage or --namespace, or name one in full"))
            }
        }
    }
}

fn decode_archive(id: &str, archive: &str) -> Result<Vec<u8>> {
    STANDARD.decode(archive).map_err(|error| {
        Problem::new(format!("the server's answer with the artifacts of {id} is damaged: {error}"))
            .hint("check any proxy on the way, and try again")
    })
}

async fn save(path: &Path, archive: Vec<u8>) -> Outcome {
    let unwritable =
        |error| Problem::new(format!("cannot write {}: {error}", path.display())).hint("name another file");
    tokio::fs::write(path, archive).await.map_err(unwritable)?;
    Ok(Exit::Success)
}

pub async fn from_server(global: &Global, client: &Client, id: &str, follows: bool) -> Outcome {
    let read = async |after| {
        client.call(&ReadLog { project: client.project.clone(), id: id.to_owned(), after: Some(after) }).await
    };
    show(global, follows, read).await
}

pub async fn from_cluster(global: &Global, reader: &Reader<'_>, run: &Value, follows: bool) -> Outcome {
    let read = async |after: String| {
        let now = reader
            .home
            .objects(Resource::workflow_runs())
            .get(run.namespace(), run.name())
            .await?
            .filter(|now| now.uid() == run.uid());
        let gone =
            || Problem::new(format!("{} is gone", run.id())).hint("a server that has a record of it has its log too");
        Ok(reader.page(&WorkflowStatus::of(&now.ok_or_else(gone)?), &after).await?)
    };
    show(global, follows, read).await
}

async fn show(global: &Global, follows: bool, read: impl AsyncFn(String) -> Result<LogPage, Vec<Problem>>) -> Outcome {
    let mut after = String::new();
    let mut last_message = String::new();
    let mut kept = Vec::new();
    let LogPage { phase, message, .. } = loop {
        let ask = async || read(after.clone()).await;
        let mut page = if follows { retry::while_transient(ask).await? } else { ask().await? };
        after.clone_from(&page.next);
        if global.is_json() {
            kept.append(&mut page.parts);
        } else {
            for part in &page.parts {
                print_part(part);
            }
        }
        if page.has_more {
            continue;
        } else if page.phase.has_ended() || !follows {
            break page;
        }
        let is_waiting = page.parts.is_empty()
            && !page.message.contains(" failed")
            && ["waiting", "cannot"].iter().any(|word| page.message.contains(word));
        if is_waiting && last_message != page.message {
            last_message.clone_from(&page.message);
            output::stderr_line(paint(DIM, &page.message));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    if global.is_json() {
        output::json(&json!({"parts": kept, "phase": phase, "message": message, "hasEnded": phase.has_ended()}));
    } else {
        output::stderr_line(format!("{} {}", paint(style_of(phase), format!("{phase:?}:")), paint(PLAIN, message)));
    }
    Ok(Exit::failure_if(follows && phase != RunPhase::Succeeded))
}

fn print_part(LogPart { step, attempt, lines }: &LogPart) {
    let name = paint(CYAN, if *attempt > 1 { format!("{step} #{attempt} |") } else { format!("{step} |") });
    for line in lines {
        output::line(format!("{name} {}", paint(PLAIN, anstream::adapter::strip_str(line))));
    }
}

pub fn style_of(phase: RunPhase) -> Style {
    match phase {
        RunPhase::Succeeded => GREEN,
        RunPhase::Failed => RED,
        RunPhase::Cancelled | RunPhase::Skipped => YELLOW,
        RunPhase::Pending | RunPhase::Running => PLAIN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_archive_is_an_error_and_not_an_empty_file() {
        assert_eq!(decode_archive("3f9a1c07be", "YWJj").unwrap(), b"abc");
        assert!(decode_archive("3f9a1c07be", "<html>").is_err());
    }
}
