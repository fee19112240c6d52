//! The limits that the operator sets on a project that is not trusted. A trusted project has no `Tenant`.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde_json::json;

use towpath_core::object::ObjectId;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;
use towpath_core::sources::AllowedSource;
use towpath_crds::{SYSTEM_NAMESPACE, Selector};

/// Names the project whose own state store a TerraformState uses.
pub const STATE_STORE_ANNOTATION: &str = "towpath.dev/vault";
pub const POD_SECURITY_LABEL: &str = "pod-security.kubernetes.io/enforce";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenant {
    pub project: String,
    /// Each pattern is a namespace's name, or the start of one followed by `*`.
    pub namespaces: Vec<String>,
    /// The project may use the kubeconfigs in these Secrets of towpath-system.
    pub clusters: Vec<String>,
    /// The project may also use these other Secrets of towpath-system.
    pub secrets: Vec<String>,
    /// A claim must ask for all labels of one of these.
    pub pools: Vec<BTreeMap<String, String>>,
    pub sources: Vec<AllowedSource>,
    /// This is the namespace and name of the service account to act as. With none, the project is `admin` in each of
    /// its namespaces, and nothing else.
    pub service_account: Option<(String, String)>,
    /// The project may use these cluster-scoped kinds, each written as `Kind` or `Kind.group`.
    pub cluster_kinds: Vec<String>,
    pub pod_security: String,
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

impl Tenant {
    /// Returns the text that stands for this tenant in a stored render key.
    ///
    /// It must stay byte for byte what release 0.1.0 hashed, or an upgrade would invalidate every tenant's keys. The
    /// names in it are therefore fixed, whatever the fields are called. A new field should appear only when it is set.
    pub fn key_text(&self) -> String {
        // There is no `..` here, so that a new field cannot be left out of the key by accident.
        let Self {
            project,
            namespaces,
            clusters,
            secrets,
            pools,
            sources,
            service_account,
            cluster_kinds,
            pod_security,
        } = self;
        format!(
            "Tenant {{ project: {project:?}, namespaces: {namespaces:?}, clusters: {clusters:?}, \
             secrets: {secrets:?}, pools: {pools:?}, sources: {sources:?}, service_account: {service_account:?}, \
             cluster_kinds: {cluster_kinds:?}, pod_security: {pod_security:?} }}"
        )
    }

    /// Returns the user that Towpath impersonates for this project's writes.
    pub fn user(&self) -> String {
        match &self.service_account {
            Some((namespace, name)) => format!("system:serviceaccount:{namespace}:{name}"),
            None => format!("towpath:project:{}", self.project),
        }
    }

    fn refusal(&self, what: impl Display, key: &str) -> Problem {
        let hint = format!("ask the server's operator to add it to the project's `{key}`");
        Problem::new(format!("project {} may not use {what}", self.project)).hint(hint)
    }

    pub fn check_namespace(&self, name: &str) -> Result<()> {
        let is_towpaths = name == SYSTEM_NAMESPACE || name.starts_with("towpath-terraform");
        let is_allowed = !is_towpaths && self.namespaces.iter().any(|pattern| matches_pattern(pattern, name));
        if !is_allowed {
            return Err(self.refusal(format_args!("the namespace {name}"), "namespaces"));
        }
        Ok(())
    }

    pub fn check_object(&self, id: &ObjectId) -> Result<()> {
        match id.namespace.as_str() {
            _ if id.kind.is_namespace() => self.check_namespace(&id.name),
            "" if self.cluster_kinds.contains(&id.kind.to_string()) => Ok(()),
            "" => Err(self.refusal(format_args!("the cluster-scoped kind {}", id.kind), "clusterKinds")),
            namespace => self.check_namespace(namespace),
        }
    }

    /// Returns whether the object is one that Towpath keeps for this project in towpath-system.
    pub fn owns_in_system(&self, id: &ObjectId) -> bool {
        id.namespace == SYSTEM_NAMESPACE && id.name.starts_with(&format!("{}.", self.project))
    }

    /// Checks that the project may read this key of a Secret in towpath-system.
    pub fn check_secret(&self, name: &str, key: &str) -> Result<()> {
        let (allowed, setting) =
            if key == "kubeconfig" { (&self.clusters, "clusters") } else { (&self.secrets, "secrets") };
        if self.has_claimed(name) || allowed.iter().any(|pattern| matches_pattern(pattern, name)) {
            return Ok(());
        }
        Err(self.refusal(format_args!("the Secret {SYSTEM_NAMESPACE}/{name}"), setting))
    }

    /// Returns whether the Secret holds the kubeconfig of a cluster that the project has claimed for itself.
    pub fn has_claimed(&self, secret: &str) -> bool {
        secret.starts_with(&format!("claim.{}.", self.project))
    }

    pub fn check_claim(&self, selector: &Selector) -> Result<()> {
        let asks_for = |labels: &BTreeMap<String, String>| {
            labels.iter().all(|(key, value)| selector.match_labels.get(key) == Some(value))
        };
        if self.pools.iter().any(asks_for) {
            return Ok(());
        }
        let asked = json!(selector.match_labels);
        Err(self.refusal(format_args!("pools by the labels {asked}"), "pools"))
    }

    pub fn check_source(&self, url: &str) -> Result<()> {
        let address = url.trim_start_matches("git::");
        // Kustomize names a revision in the query.
        let (plain, query) = address.split_once('?').unwrap_or((address, "ref="));
        if query.starts_with("ref=") && !plain.contains("..") && AllowedSource::check(&self.sources, plain).is_ok() {
            return Ok(());
        }
        Err(self.refusal(format_args!("{:.300}", redact::url(url)), "sources"))
    }

    /// Returns a pattern of this tenant that matches all the namespaces of another project's stages, if there is one.
    pub fn pattern_covering_project(&self, project: &str) -> Option<&String> {
        self.namespaces.iter().find(|pattern| matches_pattern(pattern, &format!("{project}-")))
    }

    /// Returns one pattern of each tenant, if some namespace would match both.
    pub fn overlap<'a>(&'a self, other: &'a Self) -> Option<(&'a String, &'a String)> {
        let mut pairs = self.namespaces.iter().flat_map(|own| other.namespaces.iter().map(move |theirs| (own, theirs)));
        pairs.find(|(own, theirs)| {
            matches_pattern(own, theirs.trim_end_matches('*')) || matches_pattern(theirs, own.trim_end_matches('*'))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_in_render_keys_is_that_of_the_first_release() {
        assert_eq!(
            Tenant::default().key_text(),
            r#"Tenant { project: "", namespaces: [], clusters: [], secrets: [], pools: [], sources: [], service_account: None, cluster_kinds: [], pod_security: "" }"#
        );
        let tenant = Tenant {
            project: "shop".into(),
            namespaces: vec!["shop-*".into(), "web".into()],
            clusters: vec!["edge".into()],
            secrets: vec!["a\"b".into()],
            pools: vec![BTreeMap::from([("size".into(), "small".into()), ("zone".into(), "a".into())])],
            sources: vec!["https://git.example.com/team".parse().unwrap()],
            service_account: Some(("shop".into(), "deployer".into())),
            cluster_kinds: vec!["ClusterRole".into()],
            pod_security: "baseline".into(),
        };
        let expected = concat!(
            r#"Tenant { project: "shop", namespaces: ["shop-*", "web"], clusters: ["edge"], secrets: ["a\"b"], "#,
            r#"pools: [{"size": "small", "zone": "a"}], sources: [AllowedSource(Url { scheme: "https", "#,
            r#"cannot_be_a_base: false, username: "", password: None, host: Some(Domain("git.example.com")), "#,
            r#"port: None, path: "/team", query: None, fragment: None })], "#,
            r#"service_account: Some(("shop", "deployer")), cluster_kinds: ["ClusterRole"], pod_security: "baseline" }"#,
        );
        assert_eq!(tenant.key_text(), expected);
    }
}
