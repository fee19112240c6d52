//! Decides what of a backup goes into a cluster. Nothing live is replaced, and nothing is put back that a controller
//! would destroy.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::holdings::{BackupObjects, hash_key, secrets_of};
use towpath_controllers::{self as controllers, CLAIM_ANNOTATION, CLASS_ANNOTATION, REQUESTS};
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, encoded, escape_segment};
use towpath_core::problem::{Problem, Result};
use towpath_kube::{ProjectState, Resource};
use towpath_terraform::{Run, STATE_STORE_NAMESPACE, StateSecret, StateStore};

/// On a record until its first save, so that a restore that was cut short can tell its own from a server's.
const RESTORED: &str = "towpath.dev/restored";

pub enum Write {
    /// Unless it exists.
    Add(Value),
    /// A live object, with a change.
    Replace(Value),
    /// A member, which names its claim by a UID that is new.
    Bind { member: Value, claim: Value },
}

pub struct Choice<'a> {
    saved: &'a BackupObjects,
    live: &'a BackupObjects,
    /// In an order that is safe to cut short after any of them.
    pub writes: Vec<Write>,
    pub warnings: Vec<Problem>,
}

/// Without what the old API server gave it, and what people had asked of it.
fn fresh(saved: &Value) -> Value {
    let mut object = saved.clone();
    let kept =
        ["name", "namespace", "labels", "annotations"].into_iter().filter(|key| !saved["metadata"][key].is_null());
    object.set("/metadata", kept.map(|key| (key, saved["metadata"][key].clone())).collect());
    REQUESTS.iter().for_each(|key| _ = object.remove(&format!("/metadata/annotations/{}", escape_segment(key))));
    if saved["kind"] != "StagedService" {
        object.remove("/status");
    }
    object
}

/// A state store's record, marked as restored. One that does not read stays as it is, since nothing runs on it.
fn marked(record: &Value) -> Value {
    let mut record = record.clone();
    if let Some(marked) = record.secret_data().get("record").and_then(|record| controllers::as_restored(record)) {
        record.set("/data", encoded([("record", marked)]));
    }
    record
}

/// Its lineage and its serial.
fn edition(state: &Value) -> Option<(String, i64)> {
    let state: Value = serde_json::from_slice(&StateSecret::unpack(state).ok()?).ok()?;
    Some((state.text("/lineage").to_owned(), state.number("/serial")?))
}

fn key_of(state: &Value) -> String {
    StateStore::key_of(state.namespace(), state.name())
}

impl<'a> Choice<'a> {
    pub fn new(saved: &'a BackupObjects, live: &'a BackupObjects) -> Result<Self> {
        let mut choice = Self { saved, live, writes: Vec::new(), warnings: Vec::new() };
        let (states, is_same_state_store) = (choice.choose_states(), choice.is_same_state_store(STATE_STORE_NAMESPACE));
        let classes = saved.of_kind("ClusterClass").filter(|class| {
            // Where the state store is as it was, a class with no member to restore was deleted on purpose.
            let needs_it = |state: &&Value| {
                state.namespace() == class.namespace() && state.annotation(CLASS_ANNOTATION) == Some(class.name())
            };
            !class.is_terminating() && (!is_same_state_store || states.iter().any(needs_it))
        });
        let objects: Vec<&Value> = classes.chain(states.iter().copied()).chain(choice.records()).collect();
        let missing: Vec<&Value> =
            objects.into_iter().filter(|object| !live.objects.contains_key(&object.id())).collect();
        choice.add_hash_key(&missing)?;
        let secrets: BTreeSet<ObjectId> = missing.iter().copied().flat_map(secrets_of).collect();
        secrets.iter().filter_map(|id| saved.objects.get(id)).for_each(|secret| choice.add(fresh(secret)));
        missing.into_iter().for_each(|object| choice.add_object(object));
        Ok(choice)
    }

    /// Whether it is the very namespace that was saved, so that what it lacks has been removed since.
    fn is_same_state_store(&self, name: &str) -> bool {
        let uid = |holdings: &'a BackupObjects| holdings.objects.get(&ObjectId::namespace(name)).map(Object::uid);
        uid(self.live).is_some() && uid(self.live) == uid(self.saved)
    }

    /// Fills the state stores, and returns the TerraformStates that should exist.
    fn choose_states(&mut self) -> Vec<&'a Value> {
        let (saved, live) = (self.saved, self.live);
        let (mut saved_parts, live_parts) = (saved.state_stores(), live.state_stores());
        let mut states = Vec::new();
        for state in saved.of_kind("TerraformState") {
            let (key, is_member) = (key_of(state), controllers::is_member(state));
            let state_store = StateStore::namespace_of(state);
            let (place, is_same_state_store) =
                ((state_store.as_str(), key.as_str()), self.is_same_state_store(&state_store));
            let parts: Vec<&Value> =
                saved_parts.extract_if(.., |other, _| *other == place).flat_map(|(_, parts)| parts).collect();
            let now = live.objects.get(&state.id());
            let is_another =
                |now: &Value| now.uid() != state.uid() && now.at("/status/lineage") != state.at("/status/lineage");
            let why_not = match now {
                // Slots are used again, so this may be another environment.
                Some(now) if is_member && is_another(now) => {
                    self.compare_states(&parts);
                    continue;
                }
                Some(_) => None,
                None if is_same_state_store && !live_parts.contains_key(&place) => Some("it has been destroyed since"),
                None if state.is_terminating() => Some("it was being destroyed"),
                None => self.fate_of_member(state),
            };
            // A pool would give the state of a used member to a new one.
            if why_not.is_none() || (!is_member && !is_same_state_store) {
                self.fill_state_store(place, &parts, is_member);
            }
            match why_not {
                Some(why) => {
                    let warning = Problem::warning(format!("{} is left out: {why}", state.id()));
                    self.warnings.push(warning.hint("check that none of its resources is left"));
                }
                None => states.push(state),
            }
        }
        for (place, parts) in saved_parts {
            if !self.is_same_state_store(place.0) {
                self.fill_state_store(place, &parts, false);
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
        let mut object = fresh(saved);
        match saved.text("/kind") {
            "StagedService" => object.set_metadata("annotations", RESTORED, "true"),
            // A confirmation was for the objects of its day.
            "ConfigMap" => {
                let facts =
                    saved.entries("/data").filter(|(key, _)| !key.starts_with(&ProjectState::confirmation_key("")));
                object.set("/data", json!(facts.collect::<BTreeMap<_, _>>()));
            }
            _ => {}
        }
        self.writes.push(match self.claim_of(saved) {
            Some(claim) => Write::Bind { member: object, claim: fresh(claim) },
            None => Write::Add(object),
        });
    }

    fn claim_of(&self, member: &Value) -> Option<&'a Value> {
        let uid = member.annotation(CLAIM_ANNOTATION)?;
        self.saved.of_kind("ClusterClaim").find(|claim| claim.uid() == uid && !claim.is_terminating())
    }

    /// Why its pool would destroy it, if it would.
    fn fate_of_member(&self, state: &Value) -> Option<&'static str> {
        if !controllers::is_member(state) {
            return None;
        }
        if state.annotation(CLAIM_ANNOTATION).is_none() {
            let class = Resource::cluster_classes().id(state.namespace(), state.annotation(CLASS_ANNOTATION)?);
            let has_class = self.saved.objects.get(&class).is_some_and(|class| !class.is_terminating());
            let has_failed = state.text("/status/status") == "FAILED" || !state.at("/status/hold").is_null();
            return (has_failed || !has_class).then_some("its pool was about to destroy it");
        }
        let Some(claim) = self.claim_of(state) else {
            // A stage declares its claim again, and that takes the member up.
            let was_released =
                self.saved.of_kind("ClusterClaim").any(|claim| state.annotation(CLAIM_ANNOTATION) == Some(claim.uid()));
            let awaits_claim = controllers::serves_declared_claim(state) && !was_released;
            return (!awaits_claim).then_some("its claim had ended");
        };
        let given = self.live.objects.get(&claim.id()).map_or("", |claim| claim.text("/status/terraformState/uid"));
        (!given.is_empty() && given != state.uid()).then_some("its claim has another member now")
    }

    /// The record goes before the state, since a record alone lets nothing run, and a state alone lets anything.
    fn fill_state_store(&mut self, (state_store, key): (&str, &str), parts: &[&Value], is_member: bool) {
        let id = |name: String| Resource::secrets().id(state_store, &name);
        let (record, state) = (id(StateStore::record_name_of(key)), id(StateStore::state_secret_of(key)));
        let live_record = self.live.objects.get(&record);
        let is_wanted = |part: &&&Value| match Run::of(Value::clone(part)) {
            // A live record counts its own runs.
            Some(_) => live_record.is_none() && !Run::is_under_way(part),
            None => ![&record, &state].contains(&&part.id()),
        };
        let is_whole = live_record.is_some() && self.live.objects.contains_key(&state);
        let named = |archive: &&&Value| {
            let text = live_record.and_then(|record| record.secret_data().remove("record")).unwrap_or_default();
            !is_whole
                || archive
                    .name()
                    .split('.')
                    .nth(2)
                    .is_some_and(|digest| String::from_utf8_lossy(&text).contains(digest))
        };
        parts.iter().filter(is_wanted).filter(named).for_each(|part| self.add(fresh(part)));

        let lacks_state = self.saved.objects.get(&state).filter(|_| !self.live.objects.contains_key(&state));
        // A member is never planned again, and its pool would take a hold for a failure.
        match (live_record, self.saved.objects.get(&record)) {
            (Some(live), _) if lacks_state.is_some() && !is_member => self.writes.push(Write::Replace(marked(live))),
            (None, Some(saved)) => self.add(if is_member { fresh(saved) } else { marked(&fresh(saved)) }),
            _ => {}
        }
        lacks_state.into_iter().for_each(|state| self.add(fresh(state)));
        self.compare_states(parts);
    }

    fn compare_states(&mut self, parts: &[&Value]) {
        for saved in parts {
            let editions = edition(saved).zip(self.live.objects.get(&saved.id()).and_then(edition));
            let Some(((lineage, then), (live_lineage, now))) = editions else { continue };
            let finding = match now.cmp(&then) {
                _ if lineage != live_lineage => "another state than the backup's".to_owned(),
                std::cmp::Ordering::Equal => continue,
                std::cmp::Ordering::Greater => format!("newer than the backup's (serial {now}, not {then})"),
                std::cmp::Ordering::Less => format!("older than the backup's (serial {now}, not {then})"),
            };
            let warning = Problem::warning(format!("{} is {finding}, and stays", saved.id()));
            self.warnings.push(warning.hint("to have the backup's in its place, delete that Secret and restore again"));
        }
    }

    /// Those of the projects that have none of their own. What was on a cluster that is gone is made anew, with its hooks.
    fn records(&self) -> Vec<&'a Value> {
        let own = self.live.of_kind("StagedService").filter(|record| record.annotation(RESTORED).is_none());
        let running: BTreeSet<Option<&str>> = own.map(|record| record.label(PROJECT_LABEL)).collect();
        let is_lost = |record: &Value| {
            self.saved.cluster != self.live.cluster && record.text("/spec/cluster/uid") == self.saved.cluster
        };
        let all = self.saved.of_kind("ConfigMap").chain(self.saved.of_kind("StagedService"));
        all.filter(|object| !running.contains(&object.label(PROJECT_LABEL)) && !is_lost(object)).collect()
    }

    /// With another key, hooks would run again and a pool would replace its members.
    fn add_hash_key(&mut self, missing: &[&Value]) -> Result<()> {
        let Some(saved) = self.saved.objects.get(&hash_key()) else { return Ok(()) };
        let has_hashes = |object: &&Value| controllers::is_member(object) || object["kind"] == "StagedService";
        match self.live.objects.get(&hash_key()) {
            Some(live) if live["data"] != saved["data"] && missing.iter().any(has_hashes) => {
                Err(Problem::new(format!("{} is not the backup's, whose records and pools need that one", live.id()))
                    .hint("delete it and restore again; hooks that have run here will then run once more"))
            }
            _ => {
                self.add(fresh(saved));
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_kube::tenant::STATE_STORE_ANNOTATION;

    fn holdings(cluster: &str, objects: &[Value]) -> BackupObjects {
        let mut holdings = BackupObjects { cluster: cluster.to_owned(), ..BackupObjects::default() };
        let state_store = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": STATE_STORE_NAMESPACE, "uid": cluster}});
        objects.iter().cloned().chain([state_store]).for_each(|object| holdings.add(object));
        holdings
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

    /// The names of what would be written, and the warnings.
    fn chosen(saved: &[Value], live: BackupObjects) -> (Vec<String>, String) {
        let saved = holdings("old", saved);
        let Choice { writes, warnings, .. } = Choice::new(&saved, &live).unwrap();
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
        let (names, warnings) = chosen(&saved, holdings("new", &[]));
        assert_eq!(names, ["kept for mine"]);
        assert!(warnings.contains("ci/used is left out: its claim had ended"));

        let served = with(custom("ClusterClaim", "mine"), "/status/terraformState/uid", "another");
        let (names, warnings) = chosen(&saved, holdings("new", &[served]));
        assert!(names.is_empty() && warnings.contains("its claim has another member now"));
    }

    #[test]
    fn what_was_on_its_way_out_keeps_its_state_and_what_has_gone_since_stays_gone() {
        let leaving = with(custom("TerraformState", "db"), "/metadata/deletionTimestamp", "2026-01-01T00:00:00Z");
        assert_eq!(chosen(&[leaving, state_of("db")], holdings("new", &[])).0, ["tfstate"]);

        let saved = [custom("TerraformState", "db"), state_of("db")];
        let (names, warnings) = chosen(&saved, holdings("old", &[]));
        assert!(names.is_empty() && warnings.contains("it has been destroyed since"));
        assert_eq!(chosen(&saved, holdings("old", &saved[..1])).0, ["tfstate"]);
    }

    #[test]
    fn a_tenants_state_goes_back_into_its_own_state_store() {
        let state =
            with(custom("TerraformState", "db"), "/metadata/annotations", json!({STATE_STORE_ANNOTATION: "shop"}));
        let stored = with(state_of("db"), "/metadata/namespace", "towpath-terraform-shop");
        assert_eq!(chosen(&[state, stored], holdings("old", &[])).0, ["tfstate", "db"]);
    }

    #[test]
    fn a_request_is_not_restored_and_a_pool_needs_its_own_hash_key() {
        let confirmed = with(custom("TerraformState", "db"), "/metadata/annotations/towpath.dev~1confirm", "id");
        assert_eq!(fresh(&confirmed)["metadata"], json!({"namespace": "ci", "name": "db", "annotations": {}}));

        let key = |key| towpath_core::object::secret(&hash_key().namespace, &hash_key().name, [("key", key)]);
        let saved = holdings("old", &[key("one"), custom("ClusterClaim", "mine"), member("kept", "mine-uid")]);
        let refusal = Choice::new(&saved, &holdings("new", &[key("two")])).err().unwrap();
        assert!(refusal.message.contains("towpath-hash-key is not the backup's"));
    }
}
