//! Builds and creates a WorkflowRun from what the repository says, for one version in one stage.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::history::WorkflowRecord;
use towpath_config::{Pin, Placement, Project, SourceFile, Version, Workflow, facts};
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_crds::{API_VERSION, RUN_ID_LABEL, SYSTEM_NAMESPACE, WorkflowRunSpec};
use towpath_engine::{Context, Environments};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Query, Resource};
use towpath_render::targets::StepFiles;
use towpath_render::{is_candidate, targets};

const SERVICE_URL_VARIABLE: &str = "TOWPATH_SERVICE_URL";

pub struct Launch {
    pub spec: WorkflowRunSpec,
    content: Content,
}

enum Content {
    Files(Vec<SourceFile>),
    OneOff(Arc<Placement>),
}

/// Returns the service as it is, or would be, at the record's version.
fn placement(project: &Project, record: &WorkflowRecord) -> Option<Arc<Placement>> {
    if let Some(current) =
        project.placements.get(&record.service_id()).filter(|current| current.version.commit == record.commit)
    {
        return Some(current.clone());
    }
    let pin = Pin {
        version: Some(Version { name: record.version.clone(), commit: record.commit.clone() }),
        ..Pin::default()
    };
    project.under_pin(project.stage(&record.stage)?, &record.service, &pin).ok()?.map(Arc::new)
}

/// Whether the service may have script targets, and does not load. Its one-offs are then unknown, which must not be
/// taken to mean that it has none.
fn has_broken_targets(project: &Project, record: &WorkflowRecord) -> bool {
    Workflow::may_have_targets(&project.snapshot, &record.service_id(), record.commit.as_deref())
        && placement(project, record).is_none_or(|placement| placement.inputs.is_err())
}

pub fn has_targets(project: &Project, record: &WorkflowRecord) -> bool {
    has_broken_targets(project, record)
        || placement(project, record).is_some_and(|placement| placement.targets().is_some())
}

fn one_offs(placement: &Placement) -> Vec<String> {
    let targets = placement.targets().into_iter().flat_map(|service| service.bundle.targets());
    targets.filter_map(|target| target.strip_prefix("one-offs/").map(str::to_owned)).collect()
}

impl Launch {
    pub fn exists(project: &Project, record: &WorkflowRecord) -> bool {
        let file = Workflow::file(&project.snapshot, &record.service_id(), record.commit.as_deref(), &record.workflow);
        !matches!(file, Ok(None))
            || has_broken_targets(project, record)
            || placement(project, record).is_some_and(|placement| one_offs(&placement).contains(&record.workflow))
    }

    /// Reads the record's workflow from the repository. A workflow file wins over a one-off of its name. This blocks.
    pub fn read(project: &Project, record: &WorkflowRecord) -> Result<Self, Vec<Problem>> {
        let id = record.service_id();
        let commit = record.commit.as_deref();
        let name = record.workflow.trim_start_matches("one-offs/");
        let stage = project.known_stage(&id.stage)?;
        let placement = placement(project, record);
        if !stage.problems.is_empty() {
            return Err(stage.problems.clone());
        }
        let namespace = match &placement {
            Some(placement) => &placement.inputs.as_ref().map_err(Vec::clone)?.namespace,
            None => &stage.namespace,
        };
        let known = placement.as_deref().map(one_offs).unwrap_or_default();
        let (mut spec, content) = match (Workflow::file(&project.snapshot, &id, commit, &record.workflow)?, &placement)
        {
            (Some(file), _) => {
                let Workflow { spec, wants_files } = Workflow::read(&file)?;
                let files =
                    if wants_files { Workflow::service_files(&project.snapshot, &id, commit)? } else { Vec::new() };
                (WorkflowRunSpec { target: Some(stage.run_target(namespace)), ..spec }, Content::Files(files))
            }
            (None, Some(placement))
                if let Some(service) = placement.targets()
                    && known.iter().any(|known| known == name) =>
            {
                (
                    targets::spec(service, &targets::prepared(service, &[&format!("one-offs/{name}")]))?,
                    Content::OneOff(placement.clone()),
                )
            }
            _ => {
                let names = Workflow::names(&project.snapshot, &id, commit);
                let hint = suggest(name, names.iter().chain(&known).map(String::as_str), "workflows");
                return Err(Problem::new(format!("{id} has no workflow or one-off `{name:.100}`")).hint(hint).into());
            }
        };
        spec.env.extend(facts(&project.name, &id, namespace).into_iter().chain(record.variables.clone()));
        spec.env.insert("TOWPATH_VERSION".to_owned(), record.version.clone());
        Ok(Self { spec, content })
    }

    /// Creates the Secrets that hold its files, and then the run, which gets `metadata`. It can be repeated.
    pub async fn create(
        mut self,
        context: &Context,
        project: &Project,
        record: &WorkflowRecord,
        metadata: Value,
    ) -> Result<Value> {
        let home = &context.home;
        let name = Self::name(&project.name, &record.id);
        if !self.spec.env.contains_key(SERVICE_URL_VARIABLE) {
            let address = self.address(context, project, record).await?;
            self.spec.env.insert(SERVICE_URL_VARIABLE.to_owned(), address);
        }
        let files = match self.content {
            Content::Files(files) => StepFiles { files, masks: Vec::new() },
            Content::OneOff(placement) => {
                let (Some(service), Ok(inputs)) = (placement.targets(), &placement.inputs) else {
                    let problem = Problem::new("it has no targets").about(record.service_id());
                    return Err(problem.hint("`towpath validate` says why"));
                };
                let mut environment = Environments::new(context).of(project, &record.stage, inputs).await?;
                environment.reading = context.renderer.decrypt(inputs).await?.into();
                targets::files(service, &environment)?
            }
        };
        if !files.files.is_empty() {
            let name = name.clone();
            let (packed, secrets) = blocking(move || files.to_secrets(&name)).await??;
            self.spec.files = Some(packed);
            for mut secret in secrets {
                secret.set_metadata("labels", RUN_ID_LABEL, &record.id);
                let applied = home.apply(&Resource::secrets(), &secret, false).await;
                applied.map_err(|error| error.while_trying(format_args!("write {}", secret.id())))?;
            }
        }
        let spec = self.spec.to_json();
        let mut run = json!({"apiVersion": API_VERSION, "kind": "WorkflowRun", "metadata": metadata, "spec": spec});
        run["metadata"]["name"] = name.into();
        run["metadata"]["namespace"] = SYSTEM_NAMESPACE.into();
        run.set_metadata("labels", RUN_ID_LABEL, &record.id);
        let made = home.objects(Resource::workflow_runs()).create(&run).await?;
        made.ok_or_else(|| Problem::new(format!("{} has just been made", run.id())).transient())
    }

    pub fn name(project: &str, id: &str) -> String {
        format!("{project}.{id}")
    }

    pub async fn remove_files(home: &Cluster, id: &str) -> Result<()> {
        let query =
            Query { metadata_only: true, ..Query::within(SYSTEM_NAMESPACE).labelled(format!("{RUN_ID_LABEL}={id}")) };
        for secret in home.objects(Resource::secrets()).list(&query).await? {
            home.objects(Resource::secrets()).delete(&secret).await?;
        }
        Ok(())
    }

    /// Returns the URL of the service's Kubernetes Service. It prefers the candidate's Service while this version is
    /// the candidate, and then the Service with the service's name. With none, it returns the URL that one would have.
    async fn address(&self, context: &Context, project: &Project, record: &WorkflowRecord) -> Result<String> {
        let target = self.spec.target.clone().unwrap_or_default();
        let cluster = context.home.reach(target.kubeconfig_secret.as_deref(), context.allow_exec_plugins).await?;
        if let Some(tenant) = cluster.tenant() {
            tenant.check_namespace(&target.namespace)?;
        }
        let services = cluster.objects(Resource::known("v1", "Service", "services", true));
        let labels = format!(
            "{PROJECT_LABEL}={},{STAGE_LABEL}={},{SERVICE_LABEL}={}",
            project.name, record.stage, record.service
        );
        let mut own = services.list(&Query::within(&target.namespace).labelled(labels)).await?;
        if own.is_empty() {
            own.extend(services.get(&target.namespace, &record.service).await?);
        }
        let snapshot = project.snapshot.clone();
        let id = record.service_id();
        let version = record.version.clone();
        let wants_candidate =
            blocking(move || Pin::read(&snapshot, &id).is_ok_and(|pin| pin.has_candidate(&version))).await?;
        let best = own
            .iter()
            .min_by_key(|service| (is_candidate(service.name()) != wants_candidate, service.name() != record.service));
        let port = best
            .and_then(|service| service.number("/spec/ports/0/port"))
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        Ok(format!("http://{}.{}{port}", best.map_or(record.service.as_str(), Object::name), target.namespace))
    }
}
