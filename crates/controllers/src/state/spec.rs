//! Copies the module, variables and environment that a TerraformState's spec names into the state store and the record.

use std::time::Duration;

use serde_json::json;

use super::Reconcile;
use crate::pool;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{ABANDON_ANNOTATION, ModuleSpec};
use towpath_terraform::{Archive, Inputs, Secrets, StoredInputs};

/// What a spec names, as archives in the state store.
#[derive(Clone)]
pub struct ResolvedSpec {
    /// `None` if the inputs are not to be read, or if their Secrets do not match the spec yet.
    pub inputs: Result<Option<StoredInputs>>,
    pub environment: Result<Archive>,
}

/// Whether a run can start with what the spec names.
pub struct SpecOutcome {
    /// Why no run can start.
    pub blocker: Option<Problem>,
    pub has_inputs: bool,
    /// How long until the spec has to be resolved again.
    pub valid_for: Duration,
}

impl Reconcile<'_> {
    pub(super) async fn read_spec(&mut self) -> SpecOutcome {
        self.record_object_changes();
        let generation = self.object.generation();

        // A pool's member stays as it was created, and a destroy needs nothing but the state store.
        let is_member = pool::is_member(&self.object);
        let is_fixed = self.record.wanted.is_some() && (is_member || self.record.is_destroying);
        let reads_inputs = !is_fixed || (!is_member && self.record.failures > 0);
        let mut spec = self.spec.clone();
        if is_fixed
            && self.record.generation == generation
            && let Some(applied) = &self.record.applied
        {
            // A destroy that has failed takes up new variables, but a new commit only if the spec is changed.
            spec.terraform_module_git_branch = applied.commit.clone();
        }
        let resolve = async {
            let inputs = if reads_inputs { self.store_inputs(&spec).await } else { Ok(None) };
            ResolvedSpec { inputs, environment: self.store_environment(&spec).await }
        };
        let (ResolvedSpec { inputs, environment }, valid_for) = self.states.spec_cache.get(&self.object, resolve).await;

        let mut blocker = if is_fixed { None } else { inputs.as_ref().err().or(environment.as_ref().err()).cloned() };
        let has_inputs = is_fixed || matches!(inputs, Ok(Some(_)));
        if let Ok(Some(inputs)) = inputs {
            self.record.want(inputs);
        }
        if let Ok(environment) = environment {
            self.record.set_environment(environment);
        }
        if has_inputs || blocker.is_some() {
            self.record.generation = generation;
        } else if is_member {
            blocker =
                Some(Problem::new("its class's module changed while it was being made").hint("its pool replaces it"));
        }
        SpecOutcome { blocker, has_inputs, valid_for }
    }

    /// Notes that the object has been created again, is being deleted, or has abandoned its lost state.
    fn record_object_changes(&mut self) {
        let object = &self.object;
        let record = &mut self.record;
        if record.uid != object.uid() || record.is_destroying != object.is_terminating() {
            record.reset_failures();
            record.uid = object.uid().to_owned();
            record.is_destroying = object.is_terminating();
            record.is_destroyed = false;
        }
        if record.lineage.is_some() && record.lineage.as_deref() == object.annotation(ABANDON_ANNOTATION) {
            record.lineage = None;
            record.is_complete = false;
            record.failures = 0;
        }
    }

    fn secrets(&self) -> Secrets<'_> {
        Secrets { home: &self.states.home, namespace: self.object.namespace(), coming: &[] }
    }

    async fn store_inputs(&self, spec: &ModuleSpec) -> Result<Option<StoredInputs>> {
        let Some(inputs) = Inputs::resolve(spec, &self.secrets(), &self.states.settings).await? else {
            return Ok(None);
        };
        if self.record.wanted.as_ref().is_some_and(|wanted| wanted.is_same_as(&inputs.as_stored())) {
            return Ok(Some(inputs.as_stored()));
        }
        self.state_store.put_inputs(&inputs).await.map(Some)
    }

    async fn store_environment(&self, spec: &ModuleSpec) -> Result<Archive> {
        let text = json!(self.secrets().environment(spec).await?).to_string();
        if Archive::of(text.as_bytes()) == self.record.environment {
            return Ok(self.record.environment.clone());
        }
        self.state_store.put(text.as_bytes()).await
    }
}
