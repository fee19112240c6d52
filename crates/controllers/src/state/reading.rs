//! Brings what a state's spec names into the state store, and into its memory.

use std::time::Duration;

use serde_json::json;

use super::Look;
use crate::pool;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::ABANDON_ANNOTATION;
use towpath_terraform::{Archive, Inputs, Secrets, Stored};

/// What a spec names, as the state store now has it.
#[derive(Clone)]
pub struct Reading {
    /// `None` where they are not to be read, or not yet.
    pub inputs: Result<Option<Stored>>,
    pub environment: Result<Archive>,
}

impl Look<'_> {
    /// Returns why no run can start, whether the spec's Secrets are all there, and when to read again.
    pub(super) async fn read_spec(&mut self) -> Result<(Option<Problem>, bool, Duration)> {
        let (object, memory) = (&self.object, &mut self.memory);
        if memory.uid != object.uid() || memory.is_destroying != object.is_terminating() {
            memory.start_afresh();
            (memory.uid, memory.is_destroying, memory.is_destroyed) =
                (object.uid().to_owned(), object.is_terminating(), false);
        }
        if memory.lineage.is_some() && memory.lineage.as_deref() == object.annotation(ABANDON_ANNOTATION) {
            (memory.lineage, memory.is_complete, memory.failures) = (None, false, 0);
        }
        // A member stays as it was made, and a destroy needs nothing but the state store.
        let is_member = pool::is_member(object);
        let is_fixed = memory.wanted.is_some() && (is_member || memory.is_destroying);
        let reads_inputs = !is_fixed || (!is_member && memory.failures > 0);
        let mut spec = self.spec.clone();
        if let Some(applied) = memory.applied.as_ref().filter(|_| is_fixed && memory.generation == object.generation())
        {
            // A destroy that has failed takes up new variables, but a new commit only if the spec is changed.
            spec.terraform_module_git_branch = applied.commit.clone();
        }
        let (state_store, spec, secrets) =
            (self.state_store, &spec, Secrets { home: &self.states.home, namespace: object.namespace(), coming: &[] });
        let (kept, settings) = (memory.clone(), &self.states.settings);
        let read = async {
            let inputs = async {
                let Some(inputs) = Inputs::resolve(spec, &secrets, settings).await? else { return Ok(None) };
                match kept.wanted.as_ref().is_some_and(|wanted| wanted.is_same_as(&inputs.as_stored())) {
                    true => Ok(Some(inputs.as_stored())),
                    false => state_store.put_inputs(&inputs).await.map(Some),
                }
            };
            let environment = async {
                let text = json!(secrets.environment(spec).await?).to_string();
                if Archive::of(text.as_bytes()) == kept.environment {
                    Ok(kept.environment.clone())
                } else {
                    state_store.put(text.as_bytes()).await
                }
            };
            Reading { inputs: if reads_inputs { inputs.await } else { Ok(None) }, environment: environment.await }
        };
        let (Reading { inputs, environment }, good_for) = self.states.readings.get(object, read).await;
        let trouble = inputs.as_ref().err().or(environment.as_ref().err()).filter(|_| !is_fixed).cloned();
        let is_whole = is_fixed || matches!(inputs, Ok(Some(_)));
        if let Ok(Some(inputs)) = inputs {
            memory.want(inputs);
        }
        if let Ok(environment) = environment {
            memory.set_environment(environment);
        }
        if is_whole || trouble.is_some() {
            memory.generation = object.generation();
        }
        let outdated =
            || Problem::new("its class's module changed while it was being made").hint("its pool replaces it");
        Ok((trouble.or((is_member && !is_whole).then(outdated)), is_whole, good_for))
    }
}
