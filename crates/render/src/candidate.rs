//! Blue/green: copies of a second version's workloads and Services, under names and labels of their own.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value};

use super::{Declared, Rendered};
use towpath_config::Candidate;
use towpath_core::digest::Digest;
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;

const CANDIDATE_LABEL: &str = "towpath.dev/candidate";
const SUFFIX: &str = "-candidate";
/// A StatefulSet's Pods add to its name, and still have to fit a label.
const MAX_NAME_LENGTH: usize = 52;
const MAX_LABEL_LENGTH: usize = 63;

/// These annotations and labels can protect an object from pruning. A copy must not inherit them.
const PRUNE_PROTECTION_KEYS: [&str; 3] =
    ["helm.sh/resource-policy", "argocd.argoproj.io/sync-options", "kustomize.toolkit.fluxcd.io/prune"];

/// Whether an object's name is that of a copy.
pub fn is_candidate(name: &str) -> bool {
    name.ends_with(SUFFIX)
}

/// Adds to `live` the objects that the candidate needs to run next to it. Its other objects wait for the release.
pub fn add(live: &mut Rendered, candidate_render: Rendered, candidate: &Candidate) -> Result<()> {
    let live_indexes: HashMap<ObjectId, usize> =
        live.objects.iter().enumerate().map(|(index, object)| (object.value.id(), index)).collect();
    let workloads: Vec<&Value> =
        candidate_render.objects.iter().map(|object| &object.value).filter(|object| can_run_twice(object)).collect();
    if workloads.is_empty() {
        return Err(Problem::new("the candidate has no workload that can run twice: one with no volume claim")
            .at(candidate.named_at.clone())
            .hint("deploy this service with `deploymentstrategy: direct`"));
    }
    let selectors =
        live.objects.iter().chain(&candidate_render.objects).flat_map(|object| selected_keys(&object.value));
    let copier =
        Copier { selected_keys: selectors.collect(), copied: copied_ids(&candidate_render, &workloads, &live_indexes) };

    for object in &candidate_render.objects {
        let id = object.value.id();
        if copier.copied.contains(&id) {
            let copy = Declared { value: copier.copy(&object.value), ..object.clone() };
            if live_indexes.contains_key(&copy.value.id()) {
                let problem = Problem::new(format!("the candidate's copy of {id} would replace {}", copy.value.id()));
                return Err(problem.at(object.location()).hint("rename that object"));
            }
            if candidate.is_serving
                && is_service(&object.value)
                && let Some(index) = live_indexes.get(&id)
                && let Some(service) = live.objects.get_mut(*index)
            {
                // The live Service now sends its requests to the candidate's Pods.
                service.value = object.value.clone();
                service.value.set("/spec/selector", copy.value.at("/spec/selector").clone());
            }
            live.objects.push(copy);
        } else if !live_indexes.contains_key(&id) && is_needed_to_start(&id) {
            live.objects.push(object.clone());
        }
    }
    live.looks_up |= candidate_render.looks_up;
    live.looked_up_kinds.extend(candidate_render.looked_up_kinds.iter().cloned());
    live.asked_groups.extend(candidate_render.asked_groups.iter().cloned());
    live.redactor = Redactor::of(live.all().chain(candidate_render.all()).map(|object| &object.value));
    Ok(())
}

/// Two writers could ruin a volume, so a workload that has one is only replaced at the release.
fn can_run_twice(object: &Value) -> bool {
    matches!(object.group_kind().pair(), ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet"))
        && object.items("/spec/volumeClaimTemplates").is_empty()
        && object.items("/spec/template/spec/volumes").iter().all(|volume| volume["persistentVolumeClaim"].is_null())
}

fn is_service(object: &Value) -> bool {
    object.group_kind().pair() == ("", "Service")
}

/// Returns whether the candidate's Pods may need an object of this kind, and adding one cannot affect the live version.
fn is_needed_to_start(id: &ObjectId) -> bool {
    matches!(
        id.kind.pair(),
        ("", "Namespace" | "ServiceAccount" | "ConfigMap" | "Secret") | ("rbac.authorization.k8s.io", _)
    )
}

/// The label keys by which a Service or a workload finds its Pods.
fn selected_keys(object: &Value) -> Vec<String> {
    if !is_service(object) && !object.group_kind().is_workload() {
        return Vec::new();
    }
    let pointer = if is_service(object) { "/spec/selector" } else { "/spec/selector/matchLabels" };
    let expressions = object.items("/spec/selector/matchExpressions").iter().map(|expression| expression.text("/key"));
    let keys = object.entries(pointer).map(|(key, _)| key.as_str()).chain(expressions);
    keys.map(str::to_owned).collect()
}

/// Chooses what to copy: the workloads, the Services and NetworkPolicies that select them, and what their Pods read.
fn copied_ids(
    candidate_render: &Rendered,
    workloads: &[&Value],
    live: &HashMap<ObjectId, usize>,
) -> BTreeSet<ObjectId> {
    let mut read = BTreeSet::new();
    for workload in workloads {
        let namespace = workload.text("/metadata/namespace");
        each_reference(&mut workload.at("/spec/template/spec").clone(), &mut |kind, name| {
            read.insert(ObjectId::new("v1", kind, namespace, name));
        });
    }
    let selects_one = |object: &Value, pointer: &str| {
        let is_selected = |workload: &&Value| {
            workload.text("/metadata/namespace") == object.text("/metadata/namespace")
                && object
                    .entries(pointer)
                    .all(|(key, value)| workload.at("/spec/template/metadata/labels")[key] == *value)
        };
        object.entries(pointer).next().is_some() && workloads.iter().any(is_selected)
    };
    let is_copied = |object: &&Declared| match object.value.group_kind().pair() {
        ("", "Service") => selects_one(&object.value, "/spec/selector"),
        ("networking.k8s.io", "NetworkPolicy") => selects_one(&object.value, "/spec/podSelector/matchLabels"),
        _ => {
            let id = object.value.id();
            let is_read = read.contains(&id);
            // A copy would have another random password than the data that both versions use.
            let shares_password = is_read && object.has_random_values() && live.contains_key(&id);
            !shares_password && (is_read || can_run_twice(&object.value))
        }
    };
    candidate_render.objects.iter().filter(is_copied).map(|object| object.value.id()).collect()
}

/// Visits the kind and name of each ConfigMap and Secret that a Pod's spec refers to.
fn each_reference(value: &mut Value, visit: &mut impl FnMut(&str, &mut String)) {
    match value {
        Value::Array(items) => {
            for item in items {
                each_reference(item, visit);
            }
        }
        Value::Object(map) => {
            for (key, inner) in map {
                let kind = match key.as_str() {
                    "configMap" | "configMapRef" | "configMapKeyRef" => "ConfigMap",
                    "secret" | "secretRef" | "secretKeyRef" => "Secret",
                    _ => {
                        each_reference(inner, visit);
                        continue;
                    }
                };
                let fields = inner.as_object_mut().into_iter().flatten();
                for (_, name) in fields.filter(|(field, _)| matches!(field.as_str(), "name" | "secretName")) {
                    if let Value::String(name) = name {
                        visit(kind, name);
                    }
                }
            }
        }
        _ => {}
    }
}

/// Appends the candidate's suffix. A name that would get too long is cut, and gets a hash to keep it unique.
fn renamed(name: &str, max_length: usize) -> String {
    if name.len() + SUFFIX.len() <= max_length {
        return format!("{name}{SUFFIX}").trim_start_matches('-').to_owned();
    }
    let start: String = name.chars().take(max_length - SUFFIX.len() - 7).collect();
    format!("{}-{}{SUFFIX}", start.trim_end_matches('.'), Digest::of(name).short(6))
}

struct Copier {
    /// The values of these labels change, so that no live selector matches. Other labels keep their meaning to others.
    selected_keys: BTreeSet<String>,
    copied: BTreeSet<ObjectId>,
}

impl Copier {
    fn copy(&self, original: &Value) -> Value {
        let mut copy = original.clone();
        let id = original.id();
        copy.set("/metadata/name", renamed(&id.name, MAX_NAME_LENGTH).into());
        copy.set_metadata("labels", CANDIDATE_LABEL, "true");
        copy.set_metadata("annotations", "towpath.dev/prune", "allow");
        for section in ["/metadata/annotations", "/metadata/labels"] {
            map_at(&mut copy, section, |marks| marks.retain(|key, _| !PRUNE_PROTECTION_KEYS.contains(&key.as_str())));
        }
        let mut follow = |kind: &str, name: &mut String| {
            if self.copied.contains(&ObjectId::new("v1", kind, &id.namespace, name)) {
                *name = renamed(name, MAX_NAME_LENGTH);
            }
        };
        match id.kind.kind.as_str() {
            "Service" => {
                self.relabel(&mut copy, "/spec/selector");
                keep_inside_the_cluster(&mut copy);
            }
            "NetworkPolicy" => self.reselect(&mut copy, "/spec/podSelector"),
            _ if id.kind.is_workload() => {
                self.reselect(&mut copy, "/spec/selector");
                self.relabel(&mut copy, "/spec/template/metadata/labels");
                map_at(&mut copy, "/spec/template/metadata/labels", |labels| {
                    labels.insert(CANDIDATE_LABEL.to_owned(), "true".into());
                });
                if let Some(pod) = copy.pointer_mut("/spec/template/spec") {
                    each_reference(pod, &mut follow);
                }
                if let Some(Value::String(name)) = copy.pointer_mut("/spec/serviceName") {
                    follow("Service", name);
                }
            }
            _ => {}
        }
        copy
    }

    fn relabel(&self, object: &mut Value, pointer: &str) {
        map_at(object, pointer, |labels| {
            for (key, value) in labels {
                if self.selected_keys.contains(key) {
                    rename_label(value);
                }
            }
        });
    }

    fn reselect(&self, object: &mut Value, selector: &str) {
        self.relabel(object, &format!("{selector}/matchLabels"));
        let Some(Value::Array(expressions)) = object.pointer_mut(&format!("{selector}/matchExpressions")) else {
            return;
        };
        for expression in expressions {
            if self.selected_keys.contains(expression.text("/key"))
                && let Some(Value::Array(values)) = expression.get_mut("values")
            {
                for value in values {
                    rename_label(value);
                }
            }
        }
    }
}

fn rename_label(value: &mut Value) {
    if let Value::String(text) = value {
        *text = renamed(text, MAX_LABEL_LENGTH);
    }
}

fn map_at(object: &mut Value, pointer: &str, change: impl FnOnce(&mut Map<String, Value>)) {
    if let Some(map) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
        change(map);
    }
}

/// The copy takes no address, port or DNS name that belongs to the live Service.
fn keep_inside_the_cluster(service: &mut Value) {
    let is_headless = service.text("/spec/clusterIP") == "None";
    map_at(service, "/spec", |spec| {
        let kept = ["ports", "selector", "sessionAffinity", "publishNotReadyAddresses", "ipFamilies", "ipFamilyPolicy"];
        spec.retain(|key, _| kept.contains(&key.as_str()) || (is_headless && key == "clusterIP"));
        if let Some(Value::Array(ports)) = spec.get_mut("ports") {
            for port in ports {
                port.remove("/nodePort");
            }
        }
    });
    map_at(service, "/metadata/annotations", |annotations| {
        annotations.retain(|key, _| !key.starts_with("external-dns."))
    });
}
