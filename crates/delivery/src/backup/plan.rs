//! Decides which objects of a backup to write to a cluster. It does no I/O. Nothing live is replaced, and nothing is
//! put back that a controller would destroy.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::objects::{BackupObjects, hash_key, secrets_of};
use towpath_controllers::{self as controllers, CLAIM_ANNOTATION, CLASS_ANNOTATION, REQUESTS};
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, encoded, escape_segment};
use towpath_core::problem::{Problem, Result};
use towpath_kube::{ProjectState, Resource};
use towpath_terraform::{Run, STATE_STORE_NAMESPACE, StateSecret, StateStore};

/// This annotation stays on a restored record until the engine first saves it. A restore that was cut short can so tell
/// its own records from a server's.
const RESTORED_ANNOTATION: &str = "towpath.dev/restored";

pub enum Write {
    /// Creates an object, unless it exists.
    Add(Value),
    /// Replaces a live object with a changed copy.
    Replace(Value),
    /// Creates a claim and then its pool member, which must name the claim's new UID.
    Bind { member: Value, claim: Value },
}

pub struct RestorePlan<'a> {
    saved: &'a BackupObjects,
    live: &'a BackupObjects,
    /// The writes, in an order that is safe to interrupt after any of them.
    pub writes: Vec<Write>,
    pub warnings: Vec<Problem>,
}

/// Returns a saved object without the fields that the old API server set, and without the annotations by which people
/// requested something.
fn as_new(saved: &Value) -> Value {
    let mut object = saved.clone();
    let kept =
        ["name", "namespace", "labels", "annotations"].into_iter().filter(|key| !saved["metadata"][key].is_null());
    object.set("/metadata", kept.map(|key| (key, saved["metadata"][key].clone())).collect());
    for key in REQUESTS.iter() {
        object.remove(&format!("/metadata/annotations/{}", escape_segment(key)));
    }
    if saved["kind"] != "StagedService" {
        object.remove("/status");
    }
    object
}

/// Returns a state store's record, marked as restored. An unreadable record stays as it is, since nothing runs on it.
fn marked_as_restored(record: &Value) -> Value {
    let mut record = record.clone();
    if let Some(marked_as_restored) =
        record.secret_data().get("record").and_then(|record| controllers::as_restored(record))
    {
        record.set("/data", encoded([("record", marked_as_restored)]));
    }
    record
}

/// Returns the lineage and the serial of the Terraform state in a Secret.
fn lineage_and_serial(state: &Value) -> Option<(String, i64)> {
    let state: Value = serde_json::from_slice(&StateSecret::unpack(state).ok()?).ok()?;
    Some((state.text("/lineage").to_owned(), state.number("/serial")?))
}

fn key_of(state: &Value) -> String {
    StateStore::key_of(state.namespace(), state.name())
}

impl<'a> RestorePlan<'a> {
    pub fn new(saved: &'a BackupObjects, live: &'a BackupObjects) -> Result<Self> {
        let mut plan = Self { saved, live, writes: Vec::new(), warnings: Vec::new() };
        let states = plan.plan_states();
        let is_same_state_store = plan.is_same_state_store(STATE_STORE_NAMESPACE);
        let classes = saved.of_kind("ClusterClass").filter(|class| {
            // Where the state store is as it was, a class with no member to restore was deleted on purpose.
            let needs_it = |state: &&Value| {
                state.namespace() == class.namespace() && state.annotation(CLASS_ANNOTATION) == Some(class.name())
            };
            !class.is_terminating() && (!is_same_state_store || states.iter().any(needs_it))
        });
        let objects: Vec<&Value> = classes.chain(states.iter().copied()).chain(plan.records()).collect();
        let missing: Vec<&Value> =
            objects.into_iter().filter(|object| !live.objects.contains_key(&object.id())).collect();
        plan.add_hash_key(&missing)?;
        let secrets: BTreeSet<ObjectId> = missing.iter().copied().flat_map(secrets_of).collect();
        for secret in secrets.iter().filter_map(|id| saved.objects.get(id)) {
            plan.add(as_new(secret));
        }
        for object in missing {
            plan.add_object(object);
        }
        Ok(plan)
    }

    /// Whether the live namespace is the very one that was saved. If so, whatever it lacks was removed after the
    /// backup.
    fn is_same_state_store(&self, name: &str) -> bool {
        let uid =
            |backup_objects: &'a BackupObjects| backup_objects.objects.get(&ObjectId::namespace(name)).map(Object::uid);
        uid(self.live).is_some() && uid(self.live) == uid(self.saved)
    }

    /// Plans the writes to the state stores, and returns the TerraformStates that should exist.
    fn plan_states(&mut self) -> Vec<&'a Value> {
        let saved = self.saved;
        let live = self.live;
        let mut saved_secrets = saved.state_stores();
        let live_secrets = live.state_stores();
        let mut states = Vec::new();
        for state in saved.of_kind("TerraformState") {
            let key = key_of(state);
            let is_member = controllers::is_member(state);
            let state_store = StateStore::namespace_of(state);
            let place = (state_store.as_str(), key.as_str());
            let is_same_state_store = self.is_same_state_store(&state_store);
            let secrets: Vec<&Value> =
                saved_secrets.extract_if(.., |other, _| *other == place).flat_map(|(_, secrets)| secrets).collect();
            let live_state = live.objects.get(&state.id());
            let is_another = |live_state: &Value| {
                live_state.uid() != state.uid() && live_state.at("/status/lineage") != state.at("/status/lineage")
            };
            let reason_to_skip = match live_state {
                // A pool reuses its members' names, so the live member may be another environment.
                Some(live_state) if is_member && is_another(live_state) => {
                    self.compare_states(&secrets);
                    continue;
                }
                Some(_) => None,
                None if is_same_state_store && !live_secrets.contains_key(&place) => {
                    Some("it has been destroyed since")
                }
                None if state.is_terminating() => Some("it was being destroyed"),
                None => self.reason_pool_would_destroy(state),
            };
            // A pool would give the state of a used member to a new one.
            if reason_to_skip.is_none() || (!is_member && !is_same_state_store) {
                self.fill_state_store(place, &secrets, is_member);
            }
            match reason_to_skip {
                Some(why) => {
                    let warning = Problem::warning(format!("{} is left out: {why}", state.id()));
                    self.warnings.push(warning.hint("check that none of its resources is left"));
                }
                None => states.push(state),
            }
        }
        for (place, secrets) in saved_secrets {
            if !self.is_same_state_store(place.0) {
                self.fill_state_store(place, &secrets, false);
            }
        }
        states
    }

    fn add(&mut self, object: Value) {
        if !self.live.objects.contains_key(&object.id()) {
            self.writes.push(Write::Add(object));
        }
    }

    fn add_object(&mut self, saved: &Value) {
        let mut object = as_new(saved);
        match saved.text("/kind") {
            "StagedService" => object.set_metadata("annotations", RESTORED_ANNOTATION, "true"),
            // A confirmation applied to the objects as they were then, so it is not restored.
            "ConfigMap" => {
                let entries =
                    saved.entries("/data").filter(|(key, _)| !key.starts_with(&ProjectState::confirmation_key("")));
                object.set("/data", json!(entries.collect::<BTreeMap<_, _>>()));
            }
            _ => {}
        }
        self.writes.push(match self.claim_of(saved) {
            Some(claim) => Write::Bind { member: object, claim: as_new(claim) },
            None => Write::Add(object),
        });
    }

    fn claim_of(&self, member: &Value) -> Option<&'a Value> {
        let uid = member.annotation(CLAIM_ANNOTATION)?;
        self.saved.of_kind("ClusterClaim").find(|claim| claim.uid() == uid && !claim.is_terminating())
    }

    /// Returns the reason why a pool would destroy this member if it were restored, if there is one.
    fn reason_pool_would_destroy(&self, state: &Value) -> Option<&'static str> {
        if !controllers::is_member(state) {
            return None;
        }
        if state.annotation(CLAIM_ANNOTATION).is_none() {
            let class = Resource::cluster_classes().id(state.namespace(), state.annotation(CLASS_ANNOTATION)?);
            let has_class = self.saved.objects.get(&class).is_some_and(|class| !class.is_terminating());
            let has_failed = state.text("/status/status") == "FAILED" || !state.at("/status/hold").is_null();
            return if has_failed || !has_class { Some("its pool was about to destroy it") } else { None };
        }
        let Some(claim) = self.claim_of(state) else {
            // A stage declares its claim again, and that takes the member up.
            let was_released =
                self.saved.of_kind("ClusterClaim").any(|claim| state.annotation(CLAIM_ANNOTATION) == Some(claim.uid()));
            let awaits_claim = controllers::serves_declared_claim(state) && !was_released;
            return if awaits_claim { None } else { Some("its claim had ended") };
        };
        let given = self.live.objects.get(&claim.id()).map_or("", |claim| claim.text("/status/terraformState/uid"));
        (!given.is_empty() && given != state.uid()).then_some("its claim has another member now")
    }

    /// Plans the writes of one state's Secrets. The record goes before the state, since a record alone lets nothing
    /// run, while a state alone lets anything run.
    fn fill_state_store(&mut self, (state_store, key): (&str, &str), secrets: &[&Value], is_member: bool) {
        let id = |name: String| Resource::secrets().id(state_store, &name);
        let record = id(StateStore::record_name_of(key));
        let state = id(StateStore::state_secret_of(key));
        let live_record = self.live.objects.get(&record);
        let is_wanted = |secret: &&&Value| match Run::of(Value::clone(secret)) {
            // A live record counts its own runs.
            Some(_) => live_record.is_none() && !Run::is_under_way(secret),
            None => ![&record, &state].contains(&&secret.id()),
        };
        let is_intact = live_record.is_some() && self.live.objects.contains_key(&state);
        let is_named_by_live_record = |archive: &Value| {
            let text = live_record.and_then(|record| record.secret_data().remove("record")).unwrap_or_default();
            let digest = archive.name().split('.').nth(2);
            digest.is_some_and(|digest| String::from_utf8_lossy(&text).contains(digest))
        };
        for secret in secrets.iter().filter(is_wanted) {
            // An intact state store needs only the module archives that its record names.
            if !is_intact || is_named_by_live_record(secret) {
                self.add(as_new(secret));
            }
        }

        let missing_state = if self.live.objects.contains_key(&state) { None } else { self.saved.objects.get(&state) };
        // A member is never planned again, and its pool would take a hold for a failure.
        match (live_record, self.saved.objects.get(&record)) {
            (Some(live), _) if missing_state.is_some() && !is_member => {
                self.writes.push(Write::Replace(marked_as_restored(live)))
            }
            (None, Some(saved)) => self.add(if is_member { as_new(saved) } else { marked_as_restored(&as_new(saved)) }),
            _ => {}
        }
        if let Some(state) = missing_state {
            self.add(as_new(state));
        }
        self.compare_states(secrets);
    }

    /// Warns about each live Terraform state that differs from the backup's, since the live one stays.
    fn compare_states(&mut self, secrets: &[&Value]) {
        for saved in secrets {
            let Some((saved_lineage, saved_serial)) = lineage_and_serial(saved) else { continue };
            let Some((live_lineage, live_serial)) = self.live.objects.get(&saved.id()).and_then(lineage_and_serial)
            else {
                continue;
            };
            let finding = if saved_lineage != live_lineage {
                "another state than the backup's".to_owned()
            } else if live_serial > saved_serial {
                format!("newer than the backup's (serial {live_serial}, not {saved_serial})")
            } else if live_serial < saved_serial {
                format!("older than the backup's (serial {live_serial}, not {saved_serial})")
            } else {
                continue;
            };
            let warning = Problem::warning(format!("{} is {finding}, and stays", saved.id()));
            self.warnings.push(warning.hint("to have the backup's in its place, delete that Secret and restore again"));
        }
    }

    /// Returns the saved records and project states of the projects that have no live records. Records of what ran on a
    /// cluster that is gone are left out, so that it is installed again, with its hooks.
    fn records(&self) -> Vec<&'a Value> {
        let own = self.live.of_kind("StagedService").filter(|record| record.annotation(RESTORED_ANNOTATION).is_none());
        let running: BTreeSet<Option<&str>> = own.map(|record| record.label(PROJECT_LABEL)).collect();
        let is_lost = |record: &Value| {
            self.saved.cluster != self.live.cluster && record.text("/spec/cluster/uid") == self.saved.cluster
        };
        let all = self.saved.of_kind("ConfigMap").chain(self.saved.of_kind("StagedService"));
        all.filter(|object| !running.contains(&object.label(PROJECT_LABEL)) && !is_lost(object)).collect()
    }

    /// Restores the key of Towpath's hashes. With another key, hooks would run again and a pool would replace its
    /// members.
    fn add_hash_key(&mut self, missing: &[&Value]) -> Result<()> {
        let Some(saved) = self.saved.objects.get(&hash_key()) else { return Ok(()) };
        let has_hashes = |object: &&Value| controllers::is_member(object) || object["kind"] == "StagedService";
        match self.live.objects.get(&hash_key()) {
            Some(live) if live["data"] != saved["data"] && missing.iter().any(has_hashes) => {
                Err(Problem::new(format!("{} is not the backup's, whose records and pools need that one", live.id()))
                    .hint("delete it and restore again; hooks that have run here will then run once more"))
            }
            _ => {
                self.add(as_new(saved));
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_kube::tenant::STATE_STORE_ANNOTATION;

    fn backup_objects(cluster: &str, objects: &[Value]) -> BackupObjects {
        let mut backup_objects = BackupObjects { cluster: cluster.to_owned(), ..BackupObjects::default() };
        let state_store = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": STATE_STORE_NAMESPACE, "uid": cluster}});
        for object in objects.iter().cloned().chain([state_store]) {
            backup_objects.add(object);
        }
        backup_objects
    }

    fn custom(kind: &str, name: &str) -> Value {
        let metadata = json!({"namespace": "ci", "name": name, "uid": format!("{name}-uid")});
        json!({"apiVersion": "towpath.dev/v1alpha1", "kind": kind, "metadata": metadata})
    }

    fn with(mut object: Value, pointer: &str, value: impl Into<Value>) -> Value {
        object.set(pointer, value.into());
        object
    }

    fn member(name: &str, claim: &str) -> Value {
        let member = with(custom("TerraformState", name), "/metadata/labels", json!({"towpath.dev/pool-slot": "0"}));
        with(member, "/metadata/annotations", json!({CLASS_ANNOTATION: "small", CLAIM_ANNOTATION: claim}))
    }

    fn state_of(name: &str) -> Value {
        towpath_core::object::secret(
            STATE_STORE_NAMESPACE,
            &StateStore::state_secret_of(&StateStore::key_of("ci", name)),
            [("tfstate", "")],
        )
    }

    /// Returns the names of what would be written, and the warnings.
    fn planned(saved: &[Value], live: BackupObjects) -> (Vec<String>, String) {
        let saved = backup_objects("old", saved);
        let RestorePlan { writes, warnings, .. } = RestorePlan::new(&saved, &live).unwrap();
        let name = |write: &Write| match write {
            Write::Add(object) | Write::Replace(object) => object.name().split('-').next().unwrap().to_owned(),
            Write::Bind { member, claim } => format!("{} for {}", member.name(), claim.name()),
        };
        (writes.iter().map(name).collect(), format!("{warnings:?}"))
    }

    #[test]
    fn a_member_comes_back_only_with_its_claim() {
        let saved =
            [custom("ClusterClaim", "mine"), member("kept", "mine-uid"), member("used", "gone"), state_of("used")];
        let (names, warnings) = planned(&saved, backup_objects("new", &[]));
        assert_eq!(names, ["kept for mine"]);
        assert!(warnings.contains("ci/used is left out: its claim had ended"));

        let served = with(custom("ClusterClaim", "mine"), "/status/terraformState/uid", "another");
        let (names, warnings) = planned(&saved, backup_objects("new", &[served]));
        assert!(names.is_empty() && warnings.contains("its claim has another member now"));
    }

    #[test]
    fn what_was_on_its_way_out_keeps_its_state_and_what_has_gone_since_stays_gone() {
        let leaving = with(custom("TerraformState", "db"), "/metadata/deletionTimestamp", "2026-01-01T00:00:00Z");
        assert_eq!(planned(&[leaving, state_of("db")], backup_objects("new", &[])).0, ["tfstate"]);

        let saved = [custom("TerraformState", "db"), state_of("db")];
        let (names, warnings) = planned(&saved, backup_objects("old", &[]));
        assert!(names.is_empty() && warnings.contains("it has been destroyed since"));
        assert_eq!(planned(&saved, backup_objects("old", &saved[..1])).0, ["tfstate"]);
    }

    #[test]
    fn a_tenants_state_goes_back_into_its_own_state_store() {
        let state =
            with(custom("TerraformState", "db"), "/metadata/annotations", json!({STATE_STORE_ANNOTATION: "shop"}));
        let stored = with(state_of("db"), "/metadata/namespace", "towpath-terraform-shop");
        assert_eq!(planned(&[state, stored], backup_objects("old", &[])).0, ["tfstate", "db"]);
    }

    #[test]
    fn a_request_is_not_restored_and_a_pool_needs_its_own_hash_key() {
        let confirmed = with(custom("TerraformState", "db"), "/metadata/annotations/towpath.dev~1confirm", "id");
        assert_eq!(as_new(&confirmed)["metadata"], json!({"namespace": "ci", "name": "db", "annotations": {}}));

        let key = |key| towpath_core::object::secret(&hash_key().namespace, &hash_key().name, [("key", key)]);
        let saved = backup_objects("old", &[key("one"), custom("ClusterClaim", "mine"), member("kept", "mine-uid")]);
        let refusal = RestorePlan::new(&saved, &backup_objects("new", &[key("two")])).err().unwrap();
        assert!(refusal.message.contains("towpath-hash-key is not the backup's"));
    }
}
