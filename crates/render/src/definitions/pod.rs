//! The Pod of a workload or of a Job: the definition's containers, each started by `towpath-start`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::roles::ContainerSpec;
use super::{MOUNTED, generated_name, secrets_name};
use towpath_config::definitions::{Container, Definition, Probe, ProbeType, Secret, VolumeType};
use towpath_config::to_label;
use towpath_core::digest::Digest;
use towpath_start::workflow::{CONFIG_FOLDER, CommandLine, PROGRAM_FOLDER, variable, with_secrets};

const PROGRAM_IN_IMAGE: &str = "/usr/local/bin/towpath-start";
/// The startup probe's failure threshold, which is so high that it is never reached.
const UNLIMITED_FAILURES: i32 = i32::MAX;

pub fn spec(definition: &Definition, units: &[&ContainerSpec], start_image: &str) -> Value {
    let program = json!({"name": "towpath-program", "mountPath": PROGRAM_FOLDER});
    let installer = json!({
        "name": "towpath-start",
        "image": start_image,
        "command": [PROGRAM_IN_IMAGE, "install", PROGRAM_FOLDER],
        "volumeMounts": [program],
        // The same as a container's, so that it neither raises the Pod's requests nor lowers its class.
        "resources": units.first().map(|unit| resources(unit.container)),
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
        },
    });
    let mut volumes = BTreeMap::from([
        ("towpath-program".to_owned(), json!({"emptyDir": {}})),
        ("towpath-config".to_owned(), config_volume(definition, units)),
    ]);
    let containers: Vec<Value> = units.iter().map(|unit| container(definition, unit, &mut volumes)).collect();
    for (name, volume) in &mut volumes {
        volume["name"] = name.as_str().into();
    }
    json!({
        "initContainers": [installer],
        "containers": containers,
        "volumes": volumes.into_values().collect::<Vec<_>>(),
        "nodeSelector": definition.node_selector,
        "tolerations": definition.tolerations,
    })
}

fn program() -> String {
    format!("{PROGRAM_FOLDER}/towpath-start")
}

fn secret_name(definition: &Definition, secret: &Secret) -> String {
    secret.keeper.as_deref().map_or_else(|| secrets_name(definition), generated_name)
}

/// Builds the volume with the Pod's configuration. It holds only the secrets that the Pod reads.
fn config_volume(definition: &Definition, units: &[&ContainerSpec]) -> Value {
    let mut held: BTreeMap<String, BTreeMap<&String, Value>> = BTreeMap::new();
    for (key, secret) in units.iter().flat_map(|unit| &unit.role.secrets) {
        held.entry(secret_name(definition, secret)).or_default().insert(key, json!({"key": key, "path": key}));
    }
    let config_maps = MOUNTED.map(|ending| json!({"configMap": {"name": format!("{}-{ending}", definition.name)}}));
    let secrets =
        held.iter().map(|(name, items)| json!({"secret": {"name": name, "items": Vec::from_iter(items.values())}}));
    json!({"projected": {"sources": config_maps.into_iter().chain(secrets).collect::<Vec<_>>()}})
}

fn container(definition: &Definition, unit: &ContainerSpec, volumes: &mut BTreeMap<String, Value>) -> Value {
    let own = unit.container;
    let name = &unit.workflow.name;
    let mut container = json!({
        "name": own.name,
        "image": unit.image(),
        "imagePullPolicy": own.image_pull_policy,
        "command": [program(), "run", name],
        "env": variables(definition, unit),
        "resources": resources(own),
        "volumeMounts": mounts(definition, unit, volumes),
    });
    if unit.workflow.job.is_none() {
        // It may wait for any length of time, and the other probes start only after this one has passed.
        let started = json!({"command": [program(), "started", name]});
        container["startupProbe"] =
            json!({"exec": started, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": UNLIMITED_FAILURES});
        container["readinessProbe"] = json!(own.probes.readiness.as_ref().and_then(|one| probe(one, None, 3)));
        container["livenessProbe"] = json!(own.probes.liveness.as_ref().and_then(|one| probe(one, Some(10), 10)));
        container["lifecycle"] = json!(own.lifecycle);
        container["securityContext"] = json!({"privileged": own.privileged.then_some(true)});
    }
    container
}

fn resources(container: &Container) -> Value {
    let amounts = json!({
        "cpu": container.cpu.map(|millicores| format!("{millicores}m")),
        "memory": container.ram.map(|mebibytes| format!("{mebibytes}Mi")),
    });
    json!({"requests": amounts, "limits": amounts})
}

/// Builds a Kubernetes probe. Returns `None` if there is no command, or if it is `true`, which checks nothing.
fn probe(probe: &Probe, delay: Option<u32>, period: u32) -> Option<Value> {
    let mut made = match (probe.r#type, &probe.command) {
        (ProbeType::HttpGet, _) => {
            let path = probe.path.as_deref().unwrap_or("/");
            let scheme = probe.scheme.as_deref().map(str::to_uppercase);
            json!({"httpGet": {"port": probe.port, "path": path, "scheme": scheme}})
        }
        (_, Some(CommandLine::Script(script))) if script.trim().eq_ignore_ascii_case("true") => return None,
        (_, Some(CommandLine::Script(script))) => exec("script", std::slice::from_ref(script)),
        (_, Some(CommandLine::Words(words))) => exec("words", words),
        (_, None) => return None,
    };
    made["initialDelaySeconds"] = probe.initial_delay.or(delay).filter(|delay| *delay > 0).into();
    made["timeoutSeconds"] = probe.timeout.unwrap_or(5).into();
    made["periodSeconds"] = period.into();
    Some(made)
}

fn exec(form: &str, words: &[String]) -> Value {
    // The kubelet takes `$$` for `$`, and would take `$(NAME)` for a variable.
    let words = words.iter().map(|word| word.replace('$', "$$"));
    let command: Vec<String> = [program(), form.to_owned()].into_iter().chain(words).collect();
    json!({"exec": {"command": command}})
}

fn variables(definition: &Definition, unit: &ContainerSpec) -> Vec<Value> {
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let limit =
        |name: &str, resource: &str| json!({"name": name, "valueFrom": {"resourceFieldRef": {"resource": resource}}});
    let mut variables = vec![
        field(variable::NODE_NAME, "spec.nodeName"),
        field(variable::POD_NAME, "metadata.name"),
        field(variable::POD_ADDRESS, "status.podIP"),
        limit(variable::CPU_LIMIT, "limits.cpu"),
        limit(variable::MEMORY_LIMIT, "limits.memory"),
        json!({"name": variable::REVISION, "value": unit.workflow.revision}),
    ];
    for own in &unit.container.env {
        // A secret becomes a variable of its own. The kubelet expands `$(NAME)` for variables that are listed earlier.
        let mut refer = |key: &str| {
            let name = format!("TOWPATH_SECRET_{}", Digest::of(key).short(8).to_uppercase());
            let source = json!({"name": secret_name(definition, unit.role.secrets.get(key).ok_or(())?), "key": key});
            let variable = json!({"name": name, "valueFrom": {"secretKeyRef": source}});
            if !variables.contains(&variable) {
                variables.push(variable);
            }
            Ok::<_, ()>(format!("$({name})"))
        };
        let value = own.value.as_deref().and_then(|value| with_secrets(value, &mut refer).ok());
        variables.push(
            json!({"name": own.name, "value": value.filter(|value| !value.is_empty()), "valueFrom": own.value_from}),
        );
    }
    variables
}

fn mounts(definition: &Definition, unit: &ContainerSpec, volumes: &mut BTreeMap<String, Value>) -> Vec<Value> {
    let mut mounts = vec![
        json!({"name": "towpath-program", "mountPath": PROGRAM_FOLDER}),
        json!({"name": "towpath-config", "mountPath": CONFIG_FOLDER, "readOnly": true}),
    ];
    for volume in &unit.container.volumes {
        match volume.r#type {
            VolumeType::Host => {
                volumes.insert(volume.name.clone(), json!({"hostPath": {"path": volume.path}}));
            }
            VolumeType::EmptyDir => {
                volumes.insert(volume.name.clone(), json!({"emptyDir": {}}));
            }
            // Each replica has a claim of its own, and a Job is none of them.
            VolumeType::Persistent if unit.workflow.job.is_some() => continue,
            VolumeType::Persistent => {}
        }
        let path = volume.mount_path.as_ref().unwrap_or(&volume.path);
        mounts.push(json!({"name": volume.name, "mountPath": path, "readOnly": volume.read_only.then_some(true)}));
    }
    for (key, mount) in unit.mounted_secrets().into_iter().filter_map(|key| definition.secrets.get_key_value(key)) {
        let name = to_label(&format!("secret-{key}"));
        mounts.push(json!({"name": name, "mountPath": mount.path}));
        volumes.insert(name, json!({"secret": mount.secret}));
    }
    mounts
}
