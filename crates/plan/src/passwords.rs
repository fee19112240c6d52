//! Keeps a generated password for as long as the data that it unlocks, and hands it to whoever takes that data over.
//!
//! A StatefulSet's volume claims outlive it. Git cannot bring a generated Secret back, so that Secret has to outlive
//! the StatefulSet too. Its inventory entry remembers the claims, since nothing else names them once the workloads
//! are gone.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::{Change, ClusterCache, Planner, Work, claims};
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, SERVICE_LABEL, each_string};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::{InventoryEntry, Role};
use towpath_kube::{Lookup, Query, Resource};
use towpath_render::{Declared, Rendered};

/// A generated Secret that has left Git, and that may still exist.
#[derive(Clone, PartialEq)]
pub struct DroppedSecret {
    pub entry: InventoryEntry,
    /// The workloads of its service in its namespace, which say which claims it is for until its entry does.
    pub workloads: Vec<InventoryEntry>,
}

impl DroppedSecret {
    pub fn new(entry: &InventoryEntry, inventory: &[InventoryEntry]) -> Self {
        let is_neighbour =
            |other: &&InventoryEntry| other.namespace == entry.namespace && other.id().kind.is_workload();
        Self { entry: entry.clone(), workloads: inventory.iter().filter(is_neighbour).cloned().collect() }
    }
}

async fn read_workloads<'a>(
    live: &ClusterCache,
    entries: impl Iterator<Item = &'a InventoryEntry>,
) -> Result<Vec<Value>> {
    let discovery = live.cluster.discovery();
    let mut workloads = Vec::new();
    for entry in entries {
        let id = entry.id();
        if let Lookup::Served(resource) = discovery.find(&entry.api_version, &id.kind) {
            workloads.extend(live.get(resource, &id).await?);
        }
    }
    workloads.retain(claims::has_any);
    Ok(workloads)
}

fn refers_to(workload: &Value, secret: &str) -> bool {
    let mut is_found = false;
    each_string(workload.at("/spec"), &mut |text| is_found |= text == secret);
    is_found
}

fn is_dropped_password(change: &Change) -> bool {
    let may_be_deleted = matches!(change.work, Work::Delete { .. } | Work::KeepForNow | Work::Undecided(_));
    may_be_deleted && change.entry.is_generated_secret()
}

/// The claims of one namespace that a service has, and that are still there after its plan is carried out.
struct RemainingClaims {
    names: BTreeSet<String>,
    /// The claims that have left Git, or that belong to an object which has.
    dropped: HashSet<String>,
    /// The service's own workloads that have claims, and every such StatefulSet of the namespace.
    workloads: Vec<Value>,
    /// The Secrets in Git of each service that goes on running one of those workloads.
    declared_secrets: Vec<Value>,
}

impl RemainingClaims {
    /// Whether a Secret that stays has all of this one's values, as it has after a rename.
    fn has_copy_of(&self, secret: &Value) -> bool {
        let has_all_values = |other: &Value| secret.entries("/data").all(|(key, value)| other["data"][key] == *value);
        self.declared_secrets.iter().any(|other| other.uid() != secret.uid() && has_all_values(other))
    }
}

impl Planner<'_> {
    /// Cancels the delete of each generated Secret whose volume claims remain.
    pub(super) async fn keep_passwords(&self, changes: &mut [Change]) -> Result<()> {
        if self.input.service_context.is_preview_environment {
            return Ok(());
        }
        let passwords = changes.iter().filter(|change| is_dropped_password(change));
        let namespaces: BTreeSet<String> = passwords.map(|change| change.id.namespace.clone()).collect();
        for namespace in namespaces {
            let remaining = self.remaining_claims(&namespace, changes).await?;
            for change in changes.iter_mut() {
                let has_copy = change.before.as_ref().is_some_and(|secret| remaining.has_copy_of(secret));
                if is_dropped_password(change) && change.id.namespace == namespace && !has_copy {
                    let claims = self.claims_unlocked_by(&change.entry, &remaining);
                    keep_for_claims(change, claims);
                }
            }
        }
        Ok(())
    }

    async fn remaining_claims(&self, namespace: &str, changes: &[Change]) -> Result<RemainingClaims> {
        let here = || self.input.record.status.inventory.iter().filter(|entry| entry.namespace == namespace);
        let mut workloads = read_workloads(self.live, here().filter(|entry| entry.id().kind.is_workload())).await?;
        workloads.extend(self.stateful_sets(namespace).await?.into_iter().filter(claims::has_any));
        let mut dropped = HashSet::new();
        let mut deleted = HashSet::new();
        for change in changes.iter().filter(|change| change.is_removal()) {
            let is_deleted = matches!(change.work, Work::Delete { .. }) && change.holds.is_empty();
            for id in std::iter::once(&change.id).chain(&change.takes_along) {
                if id.kind.is_volume_claim() && id.namespace == namespace {
                    dropped.insert(id.name.clone());
                    if is_deleted {
                        deleted.insert(id.name.clone());
                    }
                }
            }
        }
        let mut names = BTreeSet::new();
        let mut declared_secrets = Vec::new();
        let may_have_claims = !workloads.is_empty() || !dropped.is_empty() || here().any(|it| it.is_kept_for_claims());
        if may_have_claims && !self.is_terminating(namespace).await? {
            let claims = claims::list(&self.live.cluster, namespace).await?;
            names = claims.iter().map(|claim| claim.name().to_owned()).collect();
            names.retain(|name| !deleted.contains(name));
            let query = Query::within(namespace).labelled(format!("{PROJECT_LABEL}={}", self.live.summarizer.project));
            declared_secrets = self.live.cluster.objects(Resource::secrets()).list(&query).await?;
            let stays = |object: &Value| !self.input.service_context.dropped_uids.contains(object.uid());
            let staying = workloads.iter().filter(|workload| stays(workload));
            let services: HashSet<&str> = staying.filter_map(|workload| workload.label(SERVICE_LABEL)).collect();
            declared_secrets
                .retain(|secret| stays(secret) && secret.label(SERVICE_LABEL).is_some_and(|it| services.contains(it)));
        }
        Ok(RemainingClaims { names, dropped, workloads, declared_secrets })
    }

    /// An operator or another service may run the database for which this service has generated the password.
    async fn stateful_sets(&self, namespace: &str) -> Result<Vec<Value>> {
        let resource = Resource::known("apps/v1", "StatefulSet", "statefulsets", true);
        match self.live.cluster.list(&resource, &Query::within(namespace)).await {
            // Whoever may not list StatefulSets does not deploy any.
            Err(error) if error.is(403) => Ok(Vec::new()),
            listed => listed.map_err(|error| error.while_trying(format_args!("list the StatefulSets of {namespace}"))),
        }
    }

    async fn is_terminating(&self, namespace: &str) -> Result<bool> {
        match self.live.cluster.get(&Resource::namespaces(), &ObjectId::namespace(namespace)).await {
            Ok(found) => Ok(found.is_some_and(|namespace| namespace.is_terminating())),
            // The namespace's claims then show that they are terminating, a moment later.
            Err(error) if error.is(403) => Ok(false),
            Err(error) => Err(error.while_trying(format_args!("read Namespace {namespace}"))),
        }
    }

    /// Whether the service removes this workload, or the custom object from which an operator has made it.
    fn removes(&self, workload: &Value) -> bool {
        let owners = workload.items("/metadata/ownerReferences");
        self.inventory.iter().any(|(id, entry)| {
            let is_it = *id == workload.id() || owners.iter().any(|owner| owner.text("/uid") == entry.uid);
            is_it && !self.declared.contains(id)
        })
    }

    /// A workload that is removed may have used the Secret in any way. Any other counts only if it names the Secret.
    fn claims_unlocked_by(&self, secret: &InventoryEntry, remaining: &RemainingClaims) -> Vec<String> {
        let is_reader = |workload: &&Value| self.removes(workload) || refers_to(workload, &secret.name);
        let readers: Vec<&Value> = remaining.workloads.iter().filter(is_reader).collect();
        let is_unlocked = |claim: &&String| {
            secret.kept_for_claims.contains(claim)
                || remaining.dropped.contains(*claim)
                || readers.iter().any(|workload| claims::is_used_by(workload, claim))
        };
        remaining.names.iter().filter(is_unlocked).cloned().collect()
    }
}

fn keep_for_claims(change: &mut Change, claims: Vec<String>) {
    if claims.is_empty() {
        return;
    }
    if matches!(change.work, Work::Delete { .. }) && change.verb.is_some() {
        change.verb = None;
        change.work = Work::KeepForNow;
        change.holds.clear();
        change.note = Some(format!(
            "{} may hold a generated password, and is kept until these volume claims are deleted: {}",
            change.id,
            list(&claims, 5)
        ));
    }
    change.entry.role = Role::Leftover;
    change.entry.generated = true;
    change.entry.kept_for_claims = claims;
}

/// For a generated Secret that does not exist yet: the Secret that was generated for the claims which this service
/// takes over.
pub async fn predecessor(
    live: &ClusterCache,
    secret: &Declared,
    rendered: &Rendered,
    dropped: &[DroppedSecret],
) -> Result<Option<Value>> {
    let id = secret.value.id();
    let dropped: Vec<_> = dropped.iter().filter(|dropped| dropped.entry.namespace == id.namespace).collect();
    let objects = rendered.objects.iter().map(|object| &object.value);
    let takers: Vec<&Value> =
        objects.filter(|object| object.namespace() == id.namespace && claims::has_any(object)).collect();
    if dropped.is_empty() || takers.is_empty() {
        return Ok(None);
    }
    let mut taken = claims::list(&live.cluster, &id.namespace).await?;
    taken.retain(|claim| takers.iter().any(|workload| claims::is_used_by(workload, claim.name())));
    if taken.is_empty() {
        return Ok(None);
    }
    let mut candidates = Vec::new();
    for DroppedSecret { entry, workloads } in dropped {
        let workloads = read_workloads(live, workloads.iter()).await?;
        let was_for = |claim: &Value| {
            entry.kept_for_claims.iter().any(|name| name == claim.name())
                || workloads.iter().any(|workload| claims::is_used_by(workload, claim.name()))
        };
        if taken.iter().any(was_for) {
            candidates.extend(live.get(&Resource::secrets(), &entry.id()).await?);
        }
    }
    choose_predecessor(secret, candidates)
}

/// Takes the Secret that has one of the generated keys. Among several, it takes the one whose name ends most alike,
/// since charts put the release's name first.
fn choose_predecessor(secret: &Declared, mut candidates: Vec<Value>) -> Result<Option<Value>> {
    let pointers = secret.generated.iter().map(|pointer| pointer.replacen("/stringData/", "/data/", 1));
    let pointers: Vec<String> = pointers.collect();
    candidates.retain(|candidate| pointers.iter().any(|pointer| candidate.at(pointer).is_string()));
    let likeness = |candidate: &Value| {
        let words = candidate.name().rsplit('-').zip(secret.value.name().rsplit('-'));
        words.take_while(|(one, other)| one == other).count()
    };
    let best = candidates.iter().map(likeness).max();
    candidates.retain(|candidate| Some(likeness(candidate)) == best);
    let differ = |pair: &[Value]| pointers.iter().any(|pointer| pair[0].at(pointer) != pair[1].at(pointer));
    if candidates.windows(2).any(differ) {
        let names: Vec<&str> = candidates.iter().map(Object::name).collect();
        let problem = Problem::new(format!(
            "{} would get new values, although its volume claims go with one of the Secrets {}",
            secret.value.id(),
            list(&names, 5)
        ));
        return Err(problem
            .at(secret.location())
            .hint("delete the Secrets that it does not continue, or set its values yourself"));
    }
    Ok(candidates.pop())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use towpath_render::Provenance;

    fn chosen(name: &str, candidates: &[(&str, &str)]) -> Result<Option<String>> {
        let secret = |name: &str, key: &str| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {key: name}});
        let mut declared = Declared::new(secret(name, "password"), Provenance::Path("chart".to_owned()));
        declared.generated.push("/stringData/password".to_owned());
        let candidates = candidates.iter().map(|(name, key)| secret(name, key)).collect();
        Ok(choose_predecessor(&declared, candidates)?.map(|found| found.name().to_owned()))
    }

    #[test]
    fn the_predecessor_has_the_key_and_the_likest_name_and_is_never_guessed() {
        assert_eq!(chosen("new", &[("old", "password"), ("tls", "tls.key")]), Ok(Some("old".to_owned())));
        assert_eq!(chosen("new", &[("tls", "tls.key")]), Ok(None));
        let both = [("old-redis", "password"), ("old-postgres", "password")];
        assert_eq!(chosen("new-postgres", &both), Ok(Some("old-postgres".to_owned())));
        assert!(chosen("new-auth", &both).unwrap_err().message.contains("old-redis, old-postgres"));
    }
}
