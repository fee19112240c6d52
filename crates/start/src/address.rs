//! Computes the result of `address()`, the template function that tells where a service can be reached.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Addresses {
    pub namespace: String,
    pub cluster_domain: String,
    pub aliases: BTreeMap<String, String>,
    /// These are the namespaces of the definitions that are not in `namespace`.
    pub namespaces: BTreeMap<String, String>,
    /// These are the names of the parameters whose `tls.enabled` is true.
    pub with_tls: BTreeSet<String>,
    pub external_address: Option<String>,
    /// This is `None` if Ingresses are turned off.
    pub ingress: Option<Ingress>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ingress {
    pub domain: Option<String>,
    pub port: Option<String>,
    pub class: Option<String>,
}

#[derive(Default)]
pub struct Port {
    pub container: String,
    pub node: Option<String>,
    pub ingress: Option<String>,
}

impl Ingress {
    pub fn host(&self, prefix: &str) -> String {
        self.domain.as_ref().map_or_else(|| prefix.to_owned(), |domain| format!("{prefix}.{domain}"))
    }
}

impl Addresses {
    /// Returns the scheme, and the host with its port. An external address is the Ingress's, else the node port's, else
    /// the internal one.
    pub fn of(&self, service: &str, port: Option<&Port>, is_external: bool) -> (&'static str, String) {
        let has_tls = self.with_tls.contains(service.split('-').next().unwrap_or(service));
        let scheme = if has_tls { "https" } else { "http" };
        if is_external && let Some(port) = port {
            if let Some(ingress) = &self.ingress
                && let Some(prefix) = &port.ingress
            {
                return ("https", with_port(ingress.host(prefix), ingress.port.as_ref()));
            }
            if let Some(host) = &self.external_address
                && let Some(node_port) = &port.node
            {
                return (scheme, format!("{host}:{node_port}"));
            }
        }
        let name = self.aliases.get(service).map_or(service, String::as_str);
        let namespace = self.namespaces.get(name).unwrap_or(&self.namespace);
        (scheme, with_port(format!("{name}.{namespace}.svc.{}", self.cluster_domain), port.map(|port| &port.container)))
    }
}

fn with_port(host: String, port: Option<&String>) -> String {
    port.map_or(host.clone(), |port| format!("{host}:{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_external_address_is_the_ingress_then_the_node_port_then_the_internal_one() {
        let mut addresses = Addresses {
            namespace: "shop".into(),
            cluster_domain: "cluster.local".into(),
            aliases: [("database".into(), "pg".into())].into(),
            namespaces: [("pg".into(), "data".into())].into(),
            with_tls: ["mail".into()].into(),
            external_address: Some("192.0.2.1".into()),
            ingress: Some(Ingress { domain: Some("example.com".into()), port: Some("8443".into()), class: None }),
        };
        let port = Port { container: "80".into(), node: Some("30080".into()), ingress: Some("www".into()) };
        assert_eq!(addresses.of("database", None, false), ("http", "pg.data.svc.cluster.local".into()));
        assert_eq!(
            addresses.of("mail-api", Some(&port), false),
            ("https", "mail-api.shop.svc.cluster.local:80".into())
        );
        assert_eq!(addresses.of("web", Some(&port), true), ("https", "www.example.com:8443".into()));
        addresses.ingress = None;
        assert_eq!(addresses.of("web", Some(&port), true), ("http", "192.0.2.1:30080".into()));
        addresses.external_address = None;
        assert_eq!(addresses.of("web", Some(&port), true), ("http", "web.shop.svc.cluster.local:80".into()));
    }
}
