//! The Services and the Ingress for a definition's ports.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::object;
use towpath_config::definitions::{Definition, Kind};
use towpath_start::workflow::SERVICE_LABEL;

pub fn objects(definition: &Definition) -> Vec<Value> {
    let name = &definition.name;
    let selector = json!({SERVICE_LABEL: definition.name});
    let mut cluster_ports = BTreeMap::new();
    let mut node_ports = BTreeMap::new();
    let mut rules = Vec::new();
    for port in &definition.ports {
        let label = format!("{}-{}", port.protocol.to_lowercase(), port.container);
        let mut entry = json!({"name": label, "port": port.container, "protocol": port.protocol});
        cluster_ports.insert((port.container, port.protocol), entry.clone());
        if let Some(node_port) = port.node {
            entry["nodePort"] = node_port.into();
            node_ports.insert((port.container, port.protocol), entry);
        }
        if let Some(ingress) = &definition.ingress
            && let Some(prefix) = &port.ingress
        {
            let backend = json!({"service": {"name": name, "port": {"number": port.container}}});
            let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
            rules.push(json!({"host": ingress.host(prefix), "http": {"paths": paths}}));
        }
    }
    let mut objects = Vec::new();
    let is_headless = definition.headless || definition.kind == Kind::StatefulSet;
    if !cluster_ports.is_empty() || is_headless {
        let ports = Vec::from_iter(cluster_ports.into_values());
        let cluster_ip = is_headless.then_some("None");
        let spec = json!({"type": "ClusterIP", "clusterIP": cluster_ip, "selector": selector, "ports": ports});
        let metadata = json!({"annotations": definition.annotations.service});
        objects.push(object("v1", "Service", name, json!({"metadata": metadata, "spec": spec})));
    }
    // Node ports get a separate Service, since a NodePort Service opens every one of its ports on the nodes.
    if !node_ports.is_empty() {
        let spec = json!({"type": "NodePort", "selector": selector, "ports": Vec::from_iter(node_ports.into_values())});
        objects.push(object("v1", "Service", &format!("{name}-node"), json!({"spec": spec})));
    }
    if let Some(ingress) = &definition.ingress
        && !rules.is_empty()
    {
        let spec = json!({"ingressClassName": ingress.class, "rules": rules});
        objects.push(object("networking.k8s.io/v1", "Ingress", name, json!({"spec": spec})));
    }
    objects
}
