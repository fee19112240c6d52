use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::args::{self, Global, Narrow, Repository};
use super::output::{self, BOLD, CYAN, paint};
use super::{Outcome, render};
use crate::cluster::Scope;
use crate::engine::{self, offline};
use crate::object::{Object, ObjectId};
use crate::plan::diff;
use crate::problem::count;
use crate::redact::Redactor;

/// Show the versions and objects that differ between two stages, with no cluster
#[derive(Args)]
#[command(after_help = "Example:\n  towpath compare dev production")]
pub struct Compare {
    /// The stage on the `-` side
    #[arg(value_name = "STAGE")]
    from: String,
    /// The stage on the `+` side
    #[arg(value_name = "STAGE")]
    to: String,
    #[command(flatten)]
    repository: Repository,
    /// Fail unless the repository is this project's
    #[arg(long, value_name = "NAME")]
    project: Option<String>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

#[derive(Serialize)]
struct ServiceDifference {
    service: String,
    /// `None` where the stage lacks the service.
    from: Option<String>,
    to: Option<String>,
    objects: Vec<ObjectDifference>,
}

#[derive(Serialize)]
struct ObjectDifference {
    object: String,
    diff: String,
}

impl Compare {
    pub async fn run(self, global: &Global) -> Outcome {
        let project = self.repository.load(&Narrow { project: self.project.clone(), ..Narrow::default() }).await?;
        engine::check_scope(&project, &[], &Scope { stage: None, service: self.service.clone() })?;
        let (renderer, mut renders) = (args::renderer(), Vec::new());
        for stage in [&self.from, &self.to] {
            engine::check_scope(&project, &[], &Scope { stage: Some(stage.clone()), service: None })?;
            renders.push(
                offline::render(
                    &renderer,
                    &project,
                    &Scope { stage: Some(stage.clone()), service: self.service.clone() },
                )
                .await,
            );
        }
        let [from, to] = [0, 1]
            .map(|side| renders[side].iter().map(|render| (&render.0.id.service, render)).collect::<BTreeMap<_, _>>());
        let services: BTreeSet<&String> = from.keys().chain(to.keys()).copied().collect();
        let differences: Vec<_> = services
            .into_iter()
            .filter_map(|name| difference(name, [from.get(name).copied(), to.get(name).copied()]))
            .collect();
        match global.is_json() {
            true => output::json(&json!({"from": self.from, "to": self.to, "services": differences})),
            false => self.print(&differences),
        }
        Ok(render::report_failures(&renders.concat()))
    }

    fn print(&self, differences: &[ServiceDifference]) {
        for ServiceDifference { service, from, to, objects } in differences {
            let [from, to] = [from, to].map(|version| version.as_deref().unwrap_or("absent"));
            output::line(match service.as_str() {
                "" => paint(BOLD, "(stage)"),
                _ => format!(
                    "{}  {}",
                    paint(BOLD, service),
                    paint(CYAN, format!("{from} in {}, {to} in {}", self.from, self.to))
                ),
            });
            objects.iter().for_each(|found| {
                output::line(format!("  {}\n{}", paint(BOLD, &found.object), output::diff(&found.diff, "    ")))
            });
        }
        let versions = differences.iter().filter(|difference| difference.from != difference.to).count();
        let objects: usize = differences.iter().map(|difference| difference.objects.len()).sum();
        output::line(match differences.is_empty() {
            true => format!("{} and {} are the same.", self.from, self.to),
            false => format!(
                "{} and {} differ in {} and {}.",
                self.from,
                self.to,
                count(versions, "version"),
                count(objects, "object")
            ),
        });
    }
}

/// `None` if they are the same, or if one does not render.
fn difference(service: &str, sides: [Option<&offline::Render>; 2]) -> Option<ServiceDifference> {
    if sides.iter().flatten().any(|(_, rendered)| rendered.is_err()) {
        return None;
    }
    let [mut before, mut after] = sides.map(|side| side.map(comparable).unwrap_or_default());
    let redactor = Redactor::of(before.values().chain(after.values()));
    let ids: BTreeSet<ObjectId> = before.keys().chain(after.keys()).cloned().collect();
    let differing = ids.into_iter().map(|id| ObjectDifference {
        diff: diff::between(before.remove(&id), after.remove(&id), &redactor),
        object: id.to_string(),
    });
    let objects: Vec<_> = differing.filter(|found| !found.diff.is_empty()).collect();
    let [from, to] = sides.map(|side| side.map(|(placement, _)| placement.version.name.clone()));
    (from != to || !objects.is_empty()).then(|| ServiceDifference { service: service.to_owned(), from, to, objects })
}

/// Without what differs by nature: the stage's own namespace, and what a chart generates.
fn comparable((placement, rendered): &offline::Render) -> BTreeMap<ObjectId, Value> {
    let namespace = placement.inputs.as_ref().map_or("", |inputs| &inputs.namespace);
    let objects = rendered.iter().flat_map(|rendered| rendered.all()).map(|declared| {
        let mut object = declared.value.clone();
        declared.generated.iter().for_each(|pointer| _ = object.remove(pointer));
        if object.text("/metadata/namespace") == namespace {
            object.remove("/metadata/namespace");
        } else if object.id() == ObjectId::namespace(namespace) {
            object.set("/metadata/name", "(the stage's)".into());
        }
        (object.id(), object)
    });
    objects.collect()
}
