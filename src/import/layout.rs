//! Decides the files of the `.keptn` folder, and the versions that the stages pin.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::chart::Chart;
use super::keptn::{Deployment, Indicators, Keptn, Service};
use super::layers;
use super::tree::Document;
use super::values;
use towpath_config::{self as config, service_folder, staged_folder};
use towpath_core::object::ServiceId;
use towpath_core::yaml;
use towpath_git::{CONFIG_FOLDER, Edits, Entry, Files, below};

/// The version that imported charts get. SemVer sorts it before any version that a team would publish.
pub const IMPORTED: &str = "0.0.0-imported";

#[derive(Default)]
pub struct Layout {
    /// Every file except the charts and the pins.
    files: Files,
    pub versions: Vec<Version>,
    /// What each stage lays over its version's values.
    pub overrides: BTreeMap<ServiceId, Value>,
    /// Where files and folders came from.
    pub sources: BTreeMap<String, String>,
}

/// One of a service's distinct charts. The first stage's is at the head, as the one that the others would get next.
pub struct Version {
    pub service: String,
    pub name: String,
    /// Each stage that runs this version, with the name of the Helm release there.
    pub stages: Vec<(String, String)>,
    /// The files in which it is not the head's chart.
    pub differences: Vec<String>,
    chart: Files,
}

impl Version {
    pub fn tag(&self) -> String {
        format!("{}-{}", self.service, self.name)
    }

    pub fn is_at_head(&self) -> bool {
        self.name == IMPORTED
    }

    pub fn runs_in(&self, stage: &str) -> bool {
        self.stages.iter().any(|(name, _)| name == stage)
    }
}

pub fn chart_folder(service: &str) -> String {
    format!("{}/helm", service_folder(service))
}

pub fn pin(id: &ServiceId, version: &str, release: &str) -> (String, Entry) {
    let version = json!({"version": version});
    let helm = json!({"helm": {"releaseName": release}});
    (format!("{}/metadata.yaml", staged_folder(id)), Entry::file(yaml::to_string(&version) + &yaml::to_string(&helm)))
}

/// A service in a stage where it has a chart.
struct Deployed<'a> {
    id: ServiceId,
    service: &'a Service,
    chart: &'a Chart,
}

impl Layout {
    /// Lays out the project. The `cautious` services did not render the same in an earlier attempt, so they share only the
    /// values that all stages have, and get all of Keptn's `keptn` values explicitly.
    pub fn new(keptn: &Keptn, cautious: &BTreeSet<String>) -> Self {
        let mut layout = Self { files: keptn.project_files(), ..Self::default() };
        layout.sources.insert(format!("{CONFIG_FOLDER}/shipyard.yaml"), keptn.shipyard.path.clone());
        let names: BTreeSet<&String> = keptn.stages.iter().flat_map(|stage| stage.services.keys()).collect();
        for name in &names {
            layout.add_service(keptn, name, cautious.contains(*name));
        }
        // A service that a stage lacks may come there later, and must not find a gate that it never had.
        let pairs = keptn.stages.iter().flat_map(|stage| {
            names.iter().map(move |name| (ServiceId::new(&stage.name, name), stage.services.get(*name)))
        });
        let pairs: Vec<_> = pairs.collect();
        layout.add_documents("slo.yaml", &pairs, |service| service.slo.as_ref());
        layout.add_documents("remediation.yaml", &pairs, |service| service.remediation.as_ref());
        layout.add_indicators(keptn, &pairs);
        for (id, _) in &pairs {
            let folder = format!("{}/", staged_folder(id));
            let has_files =
                layout.files.range(folder.clone()..).next().is_some_and(|(path, _)| path.starts_with(&folder));
            if has_files && layout.version_of(id).is_none() {
                layout.put(format!("{folder}metadata.yaml"), "# No version, since Keptn had no chart for it here.\n");
            }
        }
        layout
    }

    pub fn version_of(&self, id: &ServiceId) -> Option<&Version> {
        self.versions.iter().find(|version| version.service == id.service && version.runs_in(&id.stage))
    }

    /// What to commit: the head, or the head with one other version's chart.
    pub fn pinned(&self, other: Option<&Version>) -> Edits {
        self.edits(|version| other.is_some_and(|other| other.tag() == version.tag()), None)
    }

    /// The same with every pin at `HEAD`, since no tag exists yet: the head, or with the charts that `stage` pins.
    pub fn on_trial(&self, stage: Option<&str>) -> Edits {
        self.edits(|version| stage.is_some_and(|stage| version.runs_in(stage)), Some(config::Version::HEAD))
    }

    fn edits(&self, is_chosen: impl Fn(&Version) -> bool, pinned: Option<&str>) -> Edits {
        let mut edits = Edits::adding(self.files.clone());
        let mut charts = BTreeMap::new();
        for version in &self.versions {
            if version.is_at_head() || is_chosen(version) {
                charts.insert(chart_folder(&version.service), &version.chart);
            }
            for (stage, release) in &version.stages {
                let (path, entry) =
                    pin(&ServiceId::new(stage, &version.service), pinned.unwrap_or(&version.name), release);
                edits.put(path, entry);
            }
        }
        for (folder, chart) in charts {
            edits.extend(Edits::adding(below(&folder, chart.clone())));
        }
        edits
    }

    fn put(&mut self, path: String, bytes: impl AsRef<[u8]>) {
        self.files.insert(path, Entry::file(bytes));
    }

    fn add_service(&mut self, keptn: &Keptn, name: &str, is_cautious: bool) {
        let mut groups: Vec<Vec<Deployed>> = Vec::new();
        let mut stages = Vec::new();
        for (id, service) in keptn.services().filter(|(id, _)| id.service == name) {
            let Some(chart) = &service.chart else { continue };
            stages.push(id.stage.clone());
            match groups.iter_mut().find(|group| group[0].chart.differences(chart).is_empty()) {
                Some(group) => group.push(Deployed { id, service, chart }),
                None => groups.push(vec![Deployed { id, service, chart }]),
            }
        }
        let mut settings = if stages.is_empty() { String::new() } else { format!("version: {IMPORTED}\n") };
        if stages.len() < keptn.stages.len() {
            settings += "# Where Keptn had a chart for it. Without this, it goes to every stage.\n";
            settings += &yaml::to_string(&json!({"stages": stages}));
        }
        self.put(format!("{}/metadata.yaml", service_folder(name)), settings);

        let Some(first) = groups.first() else { return };
        let head = first[0].chart;
        let shared = values::shared(&values_of(first), is_cautious);
        self.sources.insert(chart_folder(name), head.place.clone());
        for (index, group) in groups.iter().enumerate() {
            let Deployed { id, chart, .. } = &group[0];
            let (version, defaults) = match index {
                0 => (IMPORTED.to_owned(), shared.clone()),
                _ => (format!("{IMPORTED}-{}", id.stage), values::known_to(&shared, &values_of(group))),
            };
            let values = Entry::file(values::rewrite(chart.values_file.as_ref(), &defaults));
            for deployed in group {
                self.add_overrides(keptn, deployed, &defaults, is_cautious);
            }
            self.versions.push(Version {
                service: name.to_owned(),
                name: version,
                stages: group.iter().map(|Deployed { id, .. }| (id.stage.clone(), keptn.release(id))).collect(),
                differences: chart.differences(head).into_iter().map(str::to_owned).collect(),
                chart: chart.files.clone().into_iter().chain([("values.yaml".to_owned(), values)]).collect(),
            });
        }
    }

    fn add_overrides(&mut self, keptn: &Keptn, deployed: &Deployed, defaults: &Value, is_cautious: bool) {
        let Deployed { id, service, chart } = deployed;
        let mut overrides = values::difference(defaults, &chart.values);
        // What Keptn gave a chart beat its values.yaml. Towpath gives the same, but always calls a deployment `direct`.
        let mut under_keptn = overrides.remove("keptn").and_then(|own| own.as_object().cloned()).unwrap_or_default();
        let is_read = service.deployment != Deployment::Direct && chart.mentions("keptn.deployment");
        for (key, value) in keptn.given_values(id, service).as_object().into_iter().flatten() {
            if is_cautious || (is_read && key == "deployment") {
                under_keptn.insert(key.clone(), value.clone());
            } else {
                under_keptn.remove(key);
            }
        }
        if !under_keptn.is_empty() {
            overrides.insert("keptn".to_owned(), under_keptn.into());
        }
        if !overrides.is_empty() {
            let overrides = Value::from(overrides);
            self.put(format!("{}/values.yaml", staged_folder(id)), yaml::to_string(&overrides));
            self.overrides.insert(id.clone(), overrides);
        }
    }

    fn add_documents(&mut self, name: &str, pairs: &[Pair], pick: impl Fn(&Service) -> Option<&Document>) {
        let wanted: Vec<_> = pairs.iter().map(|(id, service)| (id.clone(), service.and_then(&pick))).collect();
        for (folder, Document { file, .. }) in layers::lift(&wanted) {
            self.sources.insert(format!("{folder}/{name}"), file.path.clone());
            self.put(format!("{folder}/{name}"), &file.blob.bytes);
        }
    }

    fn add_indicators(&mut self, keptn: &Keptn, pairs: &[Pair]) {
        let general = |stage: &str| Some(&keptn.stages.iter().find(|found| found.name == stage)?.indicators);
        let own = pairs.iter().map(|(id, own)| (id.clone(), own.map(|own| &own.indicators).or(general(&id.stage))));
        let stages = keptn.stages.iter().map(|stage| (ServiceId::new(&stage.name, ""), Some(&stage.indicators)));
        let all: Vec<_> = own.chain(stages).collect();
        let names: BTreeSet<&String> = all.iter().filter_map(|(_, own)| *own).flat_map(Indicators::keys).collect();
        let mut folders: BTreeMap<String, Indicators> = BTreeMap::new();
        for name in names {
            let wanted = all.iter().map(|(id, own)| (id.clone(), own.and_then(|own| own.get(name))));
            let wanted: Vec<_> = wanted.filter(|(id, query)| query.is_some() || !id.is_stage()).collect();
            for (folder, query) in layers::lift(&wanted) {
                folders.entry(folder).or_default().insert(name.clone(), query.clone());
            }
        }
        for (folder, indicators) in folders {
            let path = format!("{folder}/prometheus/sli.yaml");
            match keptn.indicator_files.iter().find(|(own, _)| *own == indicators) {
                Some((_, original)) => self.put(path, &original.bytes),
                None => self.put(path, yaml::to_string(&json!({"spec_version": "1.0", "indicators": indicators}))),
            }
        }
    }
}

/// A service in a stage, which may lack it.
type Pair<'a> = (ServiceId, Option<&'a Service>);

fn values_of<'a>(group: &[Deployed<'a>]) -> Vec<&'a Value> {
    group.iter().map(|deployed| &deployed.chart.values).collect()
}
