//! Applies objects: wave by wave, and within a wave as many at once as their order allows.

use futures::future::join_all;
use serde_json::Value;

use super::{BATCH_SIZE, Flow, Outcome, Syncer, most_serious};
use towpath_controllers::{delete_and_destroy, stands_for_infrastructure};
use towpath_core::object::{Object, ObjectId, defined_kind};
use towpath_core::problem::Problem;
use towpath_core::redact::Redactor;
use towpath_kube::{ApiError, Resource};
use towpath_plan::{Change, Work, is_create_only_conflict};

impl Syncer<'_> {
    pub(super) async fn apply_waves(&mut self, changes: &[&Change]) -> Flow {
        let mut earlier: Vec<&ObjectId> = Vec::new();
        for wave in changes.chunk_by(|a, b| a.wave == b.wave) {
            // Drift is repaired at once, however the rest of the service is doing.
            if !self.input.is_repair() && wave.iter().any(|change| change.verb.is_some()) {
                self.await_health(&earlier, &format!("wave {}", wave[0].wave)).await?;
            }
            let mut stops = Vec::new();
            for tier in wave.chunk_by(|a, b| a.order() == b.order()) {
                stops.extend(self.apply_all(tier).await.err());
                // A workload must not start without its config. A missing kind keeps back only its own objects.
                let is_only_unserved =
                    tier.iter().all(|change| matches!(change.work, Work::Impossible(_) | Work::None));
                if !stops.is_empty() && !is_only_unserved && !self.input.is_repair() {
                    break;
                }
            }
            most_serious(stops)?;
            earlier.extend(wave.iter().map(|change| &change.id));
        }
        Ok(())
    }

    pub(super) async fn await_health(&self, objects: &[&ObjectId], what: &str) -> Flow {
        let entries: Vec<_> =
            objects.iter().filter_map(|id| self.inventory.get(id)).filter(|entry| entry.role.is_object()).collect();
        match self.live.health(entries, true).await? {
            health if health.is_good() => Ok(()),
            health if health.is_final => {
                Err(Problem::new(format!("{what} cannot start: {}", health.message)).hint("mend it and push").into())
            }
            health => Err(Outcome::Waiting(format!("{what} waits for {}", health.message))),
        }
    }

    pub(super) async fn apply_all(&mut self, changes: &[&Change]) -> Flow {
        let ready: Vec<&Change> = changes.iter().copied().filter(|change| change.holds.is_empty()).collect();
        let mut results = Vec::new();
        let mut stops = Vec::new();
        for batch in ready.chunks(BATCH_SIZE) {
            if let Err(stop) = self.stop_if_suspended().await {
                stops.push(stop);
                break;
            }
            results.extend(join_all(batch.iter().map(|change| self.apply(change))).await);
        }
        for (change, result) in ready.into_iter().zip(results) {
            match (result, &change.work, self.inventory.get_mut(&change.id)) {
                (Ok(Some(applied)), Work::Apply { sent, .. }, Some(entry)) => {
                    entry.spent = false;
                    entry.uid = applied.uid().to_owned();
                    entry.sent = sent.clone();
                    entry.live = self.live.summarizer.hash(&applied);
                    if change.verb.is_some() && self.input.is_repair() {
                        self.repaired.push((change.id.clone(), change.note.clone()));
                    }
                }
                (Err(stop), ..) => stops.push(stop),
                _ => {}
            }
        }
        most_serious(stops)
    }

    async fn apply(&self, change: &Change) -> Result<Option<Value>, Outcome> {
        let cluster = &self.live.cluster;
        let id = &change.id;
        let deleting = || Outcome::Waiting(format!("waiting for the old {id} to be deleted"));
        let (resource, mut object, preparation, replaces) = match &change.work {
            Work::Apply { resource, object, preparation, replaces, .. } => {
                (resource, object.clone(), preparation, replaces)
            }
            Work::AwaitDeletion => return Err(deleting()),
            Work::Impossible(problem) => return Err(problem.clone().into()),
            _ => return Ok(None),
        };
        if let Some(patch) = preparation {
            let taken = cluster.merge(resource, id, patch).await.map_err(|error| self.refusal(&object, &error))?;
            if !object.resource_version().is_empty() {
                object.set("/metadata/resourceVersion", taken.resource_version().into());
            }
        }
        if let Some(uid) = replaces {
            let is_still_there = if stands_for_infrastructure(&id.kind) {
                delete_and_destroy(cluster, resource, id, uid).await
            } else {
                cluster.delete_with_pods(resource, id, uid).await
            };
            if is_still_there.map_err(|error| error.while_trying(format_args!("delete {id}")))? {
                return Err(deleting());
            }
        }
        let applied = self.send(resource, &object).await?;
        if let Some(verb) = change.verb {
            self.announce(verb, id);
        }
        Ok(Some(applied))
    }

    pub(super) async fn send(&self, resource: &Resource, object: &Value) -> Result<Value, Outcome> {
        let cluster = &self.live.cluster;
        let namespace = object.namespace();
        let mut applied = cluster.apply(resource, object, false).await;
        // A service's `namespace` is made when it is first needed, and never owned, so it is never deleted either.
        if applied.as_ref().is_err_and(|error| error.is(404)) && self.input.may_make_namespace(namespace) {
            cluster
                .ensure_namespace(namespace)
                .await
                .map_err(|error| error.while_trying(format_args!("create Namespace {namespace}")))?;
            applied = cluster.apply(resource, object, false).await;
        }
        let applied = match applied {
            Ok(applied) => applied,
            Err(error) if is_create_only_conflict(object, &error) => return Err(Outcome::Replan),
            Err(error) => return Err(self.refusal(object, &error).into()),
        };
        self.live.note(resource, &applied).await;
        Ok(applied)
    }

    fn refusal(&self, object: &Value, error: &ApiError) -> Problem {
        let Some((_, rendered)) = self.input.wanted else {
            return error.about_object(object, &Redactor::of([object]));
        };
        let mut redactor = rendered.redactor.clone();
        redactor.learn_object(object);
        let problem = error.about_object(object, &redactor);
        match rendered.all().find(|declared| declared.value.id() == object.id()) {
            Some(declared) if !problem.is_transient => problem.at(declared.location()),
            _ => problem,
        }
    }

    /// Waits until the custom resource definitions that were just applied are served. Returns whether there were any.
    pub(super) async fn await_definitions(&self, changes: &[&Change]) -> Result<bool, Outcome> {
        let applied = changes.iter().filter(|change| change.holds.is_empty() && change.verb.is_some());
        let definitions = applied.filter_map(|change| {
            if let Work::Apply { object, .. } = &change.work { Some((object, defined_kind(object)?.0)) } else { None }
        });
        let definitions: Vec<_> = definitions.collect();
        let cluster = &self.live.cluster;
        let are_served = || {
            let discovery = cluster.discovery();
            definitions.iter().all(|(definition, kind)| {
                let mut served = definition.items("/spec/versions").iter().filter(|version| version["served"] == true);
                served.all(|version| {
                    discovery.exactly(&format!("{}/{}", kind.group, version.text("/name")), kind).is_some()
                })
            })
        };
        cluster
            .discover_until(are_served)
            .await
            .map_err(|error| error.while_trying("ask the cluster for its kinds"))?;
        Ok(!definitions.is_empty())
    }
}
