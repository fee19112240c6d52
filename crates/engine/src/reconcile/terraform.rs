//! Reconciles what only a Terraform service has: it adds Terraform's own plan, and keeps a pinned module as it is.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Reconcile;
use crate::unit::Declaration;
use towpath_config::SourceFile;
use towpath_config::packing;
use towpath_controllers as controllers;
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::{Hold, ModuleSpec};
use towpath_io::threads::blocking;
use towpath_kube::{Query, Resource};
use towpath_plan::{ServicePlan, holds};
use towpath_render::Rendered;
use towpath_terraform::{self as terraform, Report, StateStore};

impl Reconcile {
    pub(super) async fn preview_terraform(
        &self,
        declaration: &Declaration,
        rendered: &Rendered,
        plan: &mut ServicePlan,
    ) -> Result<()> {
        if let Some(other) = &declaration.lacks_outputs_of {
            plan.notes.push(format!("the outputs of {other} are not known yet, so this has stand-ins for them"));
            return Ok(());
        } else if plan.has_errors() || !self.is_terraform() {
            return Ok(());
        }
        let objects: Vec<_> = rendered.objects.iter().map(|object| object.value.clone()).collect();
        for state in objects.iter().filter(|object| object.group_kind().is_terraform_state()) {
            let report = self.terraform_plan(state, &objects).await?;
            let problem = |error: &String| {
                Problem::new(rendered.redactor.excerpt(error))
                    .about("Terraform")
                    .hint("mend the module, or what it is given")
            };
            plan.problems.extend(report.errors.iter().map(problem));
            plan.holds = holds::merged(plan.holds.iter().chain(&report.hold));
            plan.resources.extend(report.changes);
        }
        Ok(())
    }

    /// Like a real run, it plans nothing on a state that another TerraformState uses.
    async fn terraform_plan(&self, state: &Value, objects: &[Value]) -> Result<Report> {
        let home = &self.context.home;
        let preview = |location| terraform::preview(home, &self.context.terraform, state, objects, location);
        let report = preview(controllers::granted_location(home, state).await?).await?;
        let Some(found) = report.found.clone() else { return Ok(report) };

        let state_store = Query::within(&StateStore::namespace_of(state));
        if let Some(refusal) = controllers::find_other_user(home, state_store, state, &found).await? {
            return Err(refusal);
        }
        let first = self
            .head_declarations
            .state_locations
            .lock()
            .await
            .entry(found.location.clone())
            .or_insert(self.id())
            .clone();
        if first != self.id() {
            return Err(controllers::found_state_in_use(&found, first));
        }
        preview(Some(found.location)).await
    }

    /// A version never changes, so its module can differ from the one that runs only if that one took files from the
    /// branch, as modules outside the service's folder once did.
    pub(super) async fn pinned_module_hold(&self, declaration: &Declaration) -> Result<Option<Hold>> {
        let status = &self.result.record.status;
        let Some(placement) = &self.placement else { return Ok(None) };
        let (Some((namespace, service)), Ok(inputs)) = (placement.terraform(), &placement.inputs) else {
            return Ok(None);
        };
        let is_same_version =
            placement.version.commit.as_ref() == Some(&status.commit) && placement.version.name == status.version;
        let has_other_inputs = declaration.wanted.as_ref().is_some_and(|wanted| wanted.inputs != status.inputs);
        if !is_same_version || !has_other_inputs {
            return Ok(None);
        }
        let Some(archive) = self.running_module(namespace, &service.name).await? else { return Ok(None) };
        let running = blocking(move || packing::unpack(&archive)).await??;

        // A decrypted file is passed as variables, so no archive has it.
        let decrypted: BTreeSet<&str> = inputs.encrypted_files().map(|file| file.path.as_str()).collect();
        let mut differences = differences(&running, &service.module.files);
        differences.retain(|path, _| !decrypted.contains(path));
        if differences.is_empty() {
            return Ok(None);
        }
        let mut hasher = Hasher::default();
        for (path, digest) in &differences {
            hasher.part(path).part(digest);
        }
        let subject = format!("{} {} {}", self.id(), status.commit, hasher.finish().short(32));
        let paths: Vec<&str> = differences.into_keys().collect();
        let reason = format!(
            "{} runs {} from the branch, and would go back to what version {} has; to keep what runs, publish and pin a new version",
            self.id(),
            list(&paths, 3),
            status.version
        );
        Ok(self.service_context.unconfirmed(holds::single("module", subject, reason)))
    }

    /// The module's archive as it was last applied, or as the state store has it if its objects are gone.
    async fn running_module(&self, namespace: &str, name: &str) -> Result<Option<Vec<u8>>> {
        let home = &self.context.home;
        let states = Resource::terraform_states();
        let mut live = None;
        if home.discovery().serves(&states.group_kind()) {
            live = home.objects(states).get(namespace, name).await?;
        }
        if let Some(packed) = live.and_then(|state| state.part::<ModuleSpec>("/spec").packed_module) {
            let mut secrets = Vec::new();
            for name in &packed.secrets {
                secrets.extend(home.objects(Resource::secrets()).get(namespace, name).await?);
            }
            if let Some((archive, _)) = packing::from_secrets(&packed, &secrets) {
                return Ok(Some(archive));
            }
        }
        let state_store = StateStore::namespace_for(home.tenant().map(|tenant| tenant.project.as_str()));
        controllers::wanted_module(StateStore {
            home,
            namespace: &state_store,
            key: &StateStore::key_of(namespace, name),
        })
        .await
    }

    pub(super) fn is_terraform(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.terraform().is_some())
    }
}

/// The paths whose content differs, each with the digest of what runs. That of a file which does not run is zero.
fn differences<'a>(running: &'a [SourceFile], pinned: &'a [SourceFile]) -> BTreeMap<&'a str, Digest> {
    let digests = |files: &'a [SourceFile]| -> BTreeMap<&'a str, Digest> {
        files.iter().map(|file| (file.path.as_str(), Digest::of(&file.blob.bytes))).collect()
    };
    let running = digests(running);
    let pinned = digests(pinned);
    let differing = running.keys().chain(pinned.keys()).filter(|path| running.get(*path) != pinned.get(*path));
    differing.map(|path| (*path, running.get(path).copied().unwrap_or_default())).collect()
}
