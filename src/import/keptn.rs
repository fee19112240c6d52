//! A project as Keptn understood it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::chart::{self, Chart};
use super::leftovers::{self, Leftover};
use super::tree::{Document, Tree};
use towpath_config as config;
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_git::{Blob, CONFIG_FOLDER, Entry, Files};

pub const BLUE_GREEN: &str = "blue_green_service";
/// Keptn's Helm service kept a release's name below this length.
const RELEASE_LIMIT: usize = 53;

/// Queries by name.
pub type Indicators = BTreeMap<String, String>;

pub struct Keptn {
    pub name: String,
    /// The default branch.
    pub branch: String,
    /// In the 0.2 format, with the place that it came from.
    pub shipyard: config::SourceFile,
    pub stages: Vec<Stage>,
    /// Every SLI file, so that one which comes out unchanged keeps its comments.
    pub indicator_files: Vec<(Indicators, Blob)>,
    pub leftovers: Vec<Leftover>,
    pub warnings: Vec<Problem>,
}

pub struct Stage {
    pub name: String,
    /// Its branch's head, if it has a branch.
    pub commit: Option<String>,
    /// The `deploymentstrategy` of its delivery.
    pub strategy: String,
    /// The project's and its own.
    pub indicators: Indicators,
    pub services: BTreeMap<String, Service>,
}

/// How Keptn last deployed a service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deployment {
    Canary,
    Direct,
    UserManaged,
}

impl Deployment {
    /// Returns the value that Keptn gave a chart as `keptn.deployment`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Canary => "canary",
            Self::Direct => "direct",
            Self::UserManaged => "user_managed",
        }
    }
}

/// One service in one stage.
pub struct Service {
    pub chart: Option<Chart>,
    pub deployment: Deployment,
    /// The copies of its workloads that take the traffic under blue/green.
    pub primaries: Vec<Value>,
    pub slo: Option<Document>,
    pub remediation: Option<Document>,
    /// The indicators of the project, the stage and the service, merged.
    pub indicators: Indicators,
}

impl Keptn {
    /// Each service in each stage, in the shipyard's order.
    pub fn services(&self) -> impl Iterator<Item = (ServiceId, &Service)> {
        self.stages
            .iter()
            .flat_map(|stage| stage.services.iter().map(|(name, service)| (ServiceId::new(&stage.name, name), service)))
    }

    /// Prefixes a problem with the service's id, and points it at the service's chart.
    pub fn locate_problem(&self, id: &ServiceId, problem: Problem) -> Problem {
        let chart = self.services().find(|(found, _)| found == id).and_then(|(_, service)| service.chart.as_ref());
        let problem = problem.about(id);
        match chart {
            Some(chart) => problem.in_file(&chart.place),
            None => problem,
        }
    }

    /// Returns the Helm release's name. Keptn dropped the project, and then the stage, from a name that was too long.
    pub fn release(&self, ServiceId { stage, service }: &ServiceId) -> String {
        let names = [format!("{}-{stage}-{service}", self.name), format!("{stage}-{service}")];
        let fitting = names.into_iter().find(|name| name.len() < RELEASE_LIMIT);
        fitting.unwrap_or_else(|| service.chars().take(RELEASE_LIMIT - 1).collect())
    }

    /// What Keptn's Helm service gave every chart under `keptn`.
    pub fn given_values(&self, id: &ServiceId, service: &Service) -> Value {
        let deployment = service.deployment.name();
        json!({"project": self.name, "stage": id.stage, "service": id.service, "deployment": deployment})
    }

    /// The files that make a folder a project with these stages.
    pub fn project_files(&self) -> Files {
        Files::from([
            (format!("{CONFIG_FOLDER}/shipyard.yaml"), Entry::File(self.shipyard.blob.clone())),
            (
                format!("{CONFIG_FOLDER}/project.yaml"),
                Entry::file(towpath_core::yaml::to_string(&json!({"name": self.name}))),
            ),
        ])
    }

    /// Adds the tree's indicators to `weaker`.
    pub fn take_indicators(&mut self, tree: &mut Tree, weaker: &Indicators) -> Result<Indicators> {
        let Some(Document { file, root, value }) = tree.take_yaml("prometheus/sli")? else { return Ok(weaker.clone()) };
        let listed = root.get("indicators").map_or(&[][..], |indicators| indicators.entries());
        let query = |(name, query): &(towpath_core::yaml::Node, towpath_core::yaml::Node)| {
            Some((name.as_typed()?.to_owned(), query.as_typed()?.to_owned()))
        };
        let is_map = value.is_object() && (value["indicators"].is_object() || value["indicators"].is_null());
        let own: Option<Indicators> = if is_map { listed.iter().map(query).collect() } else { None };
        let Some(own) = own else {
            let problem = Problem::new("`indicators` is not a map of names to queries");
            let place = file.text()?.locate(root.closest(&["indicators"]));
            return Err(problem.at(place).hint("write each as `NAME: \"QUERY\"`"));
        };
        self.indicator_files.push((own.clone(), file.blob));
        Ok(weaker.clone().into_iter().chain(own).collect())
    }

    /// `stage` comes with the project's indicators. `inherited` is the default branch, which a stage's was cut from.
    pub fn add_stage(&mut self, mut stage: Stage, mut tree: Tree, inherited: &Tree) -> Result<()> {
        for name in service_names(&tree) {
            let mut folder = tree.take_folder(&name);
            // Two dots would make its tags invalid.
            if config::check_service(&name).is_err() || name.contains("..") {
                self.leftovers.push(Leftover::new(&folder, "", leftovers::BAD_NAME));
                continue;
            }
            let service = self.take_service(&mut folder, &name, &stage)?;
            stage.services.insert(name, service);
            self.leftovers.extend(leftovers::of(&folder));
        }
        stage.indicators = self.take_indicators(&mut tree, &stage.indicators)?;
        for service in stage.services.values_mut() {
            service.indicators = stage.indicators.clone().into_iter().chain(service.indicators.clone()).collect();
        }
        tree.files.retain(|path, entry| inherited.files.get(path) != Some(entry));
        self.leftovers.extend(leftovers::of(&tree));
        self.stages.push(stage);
        Ok(())
    }

    fn take_service(&mut self, folder: &mut Tree, name: &str, stage: &Stage) -> Result<Service> {
        let generated = chart::generated_objects(folder, name);
        let is_primary = |object: &&Value| object.group_kind().is_workload() && object.name().ends_with("-primary");
        let primaries: Vec<Value> = generated.iter().flatten().filter(is_primary).cloned().collect();
        // One stage could deploy its services in different ways, and what Keptn generated tells which it last used.
        let deployment = if !primaries.is_empty() {
            Deployment::Canary
        } else if generated.is_some() {
            Deployment::Direct
        } else if stage.strategy == "user_managed" || folder.has_yaml("helm/endpoints") {
            Deployment::UserManaged
        } else if stage.strategy == BLUE_GREEN {
            Deployment::Canary
        } else {
            Deployment::Direct
        };
        Ok(Service {
            chart: Chart::take(folder, name)?,
            deployment,
            primaries,
            slo: folder.take_yaml("slo")?,
            remediation: folder.take_yaml("remediation")?,
            indicators: self.take_indicators(folder, &Indicators::new())?,
        })
    }
}

/// Keptn gave each service's folder a metadata.yaml, which one made by hand may lack.
fn service_names(tree: &Tree) -> BTreeSet<String> {
    let is_a_sign =
        |rest: &str| rest.starts_with("helm/") || matches!(config::yaml_stem(rest), Some("metadata" | "slo"));
    let folders = tree.files.keys().filter_map(|path| path.split_once('/'));
    folders.filter(|(name, rest)| !name.starts_with('.') && is_a_sign(rest)).map(|(name, _)| name.to_owned()).collect()
}
