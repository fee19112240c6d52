//! Lists the files that the import does not carry into `.keptn`, with advice for each.

use serde::Serialize;

use super::tree::Tree;

pub const BAD_NAME: &str = "Towpath cannot have a service of this name; add it by hand under another";
pub const STRAY_STAGE: &str = "the shipyard has no such stage";
const GENERATED: &str = "Keptn generated this chart, with Istio's routes and any primary copies; \
                         put the routes that you still need in the stage's manifests/";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Leftover {
    pub branch: String,
    /// The path of a folder ends in `/`.
    pub path: String,
    pub reason: &'static str,
}

impl Leftover {
    pub fn new(tree: &Tree, path: &str, reason: &'static str) -> Self {
        Self { branch: tree.branch.clone(), path: format!("{}{path}", tree.prefix), reason }
    }
}

/// All that is still in the tree, each folder as one.
pub fn of(tree: &Tree) -> Vec<Leftover> {
    let mut leftovers: Vec<Leftover> = Vec::new();
    for path in tree.files.keys() {
        let names: Vec<&str> = path.split('/').collect();
        let Some((depth, reason)) = explain(&names) else { continue };
        let shown = if depth < names.len() { names[..depth].join("/") + "/" } else { path.clone() };
        leftovers.push(Leftover::new(tree, &shown, reason));
    }
    leftovers.sort();
    leftovers.dedup();
    leftovers
}

/// Returns how many segments of the path to show, and why it is not carried. Keptn's own bookkeeping gives `None`.
fn explain(names: &[&str]) -> Option<(usize, &'static str)> {
    let endings = [".yaml", ".yml", ".tgz"];
    let stems = names.iter().map(|name| endings.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name));
    Some(match stems.collect::<Vec<_>>().as_slice() {
        ["metadata" | "shipyard"] => return None,
        ["helm", name, ..] if name.ends_with("-generated") => (2, GENERATED),
        ["helm", "endpoints"] => (2, "Towpath does not read these URLs; give them to whatever runs the tests"),
        ["helm" | "charts", _, ..] => {
            (2, "a service has one chart, helm/SERVICE; if this one runs too, make it a service of its own")
        }
        ["job", _, ..] => (1, "Towpath has no job executor; have an outside executor answer these tasks, or use hooks"),
        ["jmeter" | "locust" | "k6", _, ..] => {
            (1, "Towpath runs no load tests; have an outside executor answer `test`")
        }
        ["webhook", _, ..] => (1, "Towpath does not send these requests; have an outside executor answer their tasks"),
        ["slo" | "remediation"] => (1, "Keptn read only the one in a service's folder, and only one spelling of it"),
        [provider, "sli"] | [provider @ "dynatrace", _, ..] if *provider != "prometheus" => {
            (1, "Towpath asks only Prometheus; write these indicators as its queries in prometheus/sli.yaml")
        }
        ["prometheus", _, ..] => (2, "of Prometheus's files Towpath reads only sli.yaml"),
        _ => (1, "Towpath has no use for it; it stays where it is"),
    })
}
