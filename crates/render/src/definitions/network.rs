//! The Services and the Ingress for a definition's ports.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::object;
use towpath_config::definitions::{Definition, Kind};
use towpath_start::workflow::SERVICE_LABEL;

pub fn objects(definition: &Definition) -> Vec<Value> {
    let (name, selector) = (&definition.name, json!({SERVICE_LABEL: definition.name}));
    let (mut inner, mut outer, mut rules) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for port in &definition.ports {
        let label = format!("{}-{}", port.protocol.to_lowercase(), port.container);
        let mut entry = json!({"name": label, "port": port.container, "protocol": port.protocol});
        inner.insert((port.container, port.protocol), entry.clone());
        entry["nodePort"] = port.node.into();
        outer.extend(port.node.map(|_| ((port.container, port.protocol), entry)));
        if let Some((ingress, prefix)) = definition.ingress.as_ref().zip(port.ingress.as_ref()) {
            let backend = json!({"service": {"name": name, "port": {"number": port.container}}});
            let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
            rules.push(json!({"host": ingress.host(prefix), "http": {"paths": paths}}));
        }
    }
    let (mut objects, is_headless) = (Vec::new(), definition.headless || definition.kind == Kind::StatefulSet);
    if !inner.is_empty() || is_headless {
        let ports = Vec::from_iter(inner.into_values());
        let spec = json!({"type": "ClusterIP", "clusterIP": is_headless.then_some("None"), "selector": selector, "ports": ports});
        let metadata = json!({"annotations": definition.annotations.service});
        objects.push(object("v1", "Service", name, json!({"metadata": metadata, "spec": spec})));
    }
    // A Service of its own, since a NodePort Service opens every one of its ports on the nodes.
    if !outer.is_empty() {
        let spec = json!({"type": "NodePort", "selector": selector, "ports": Vec::from_iter(outer.into_values())});
        objects.push(object("v1", "Service", &format!("{name}-node"), json!({"spec": spec})));
    }
    if let Some(ingress) = definition.ingress.as_ref().filter(|_| !rules.is_empty()) {
        let spec = json!({"ingressClassName": ingress.class, "rules": rules});
        objects.push(object("networking.k8s.io/v1", "Ingress", name, json!({"spec": spec})));
    }
    objects
}
