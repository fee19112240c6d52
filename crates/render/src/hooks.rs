//! Tells actions from objects: Helm's hooks, Argo CD's, and `towpath.dev/hook`.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::{Declared, Rendered};
use towpath_core::object::Object;
use towpath_core::problem::Problem;

const HOOK_ANNOTATIONS: [&str; 3] = ["towpath.dev/hook", "argocd.argoproj.io/hook", "helm.sh/hook"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Pre,
    Post,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Pre { "pre-hook" } else { "post-hook" })
    }
}

#[derive(Clone)]
pub struct Action {
    pub object: Declared,
    /// Each phase that it runs in, and whether on an upgrade or on an install.
    occasions: Vec<(Phase, bool)>,
    weight: i64,
    /// Helm's post-hooks do not wait, and a chart's Pods may need their work to become healthy.
    pub awaits_health: bool,
    pub delete_on_success: bool,
    pub delete_on_failure: bool,
}

impl Action {
    pub fn runs_in(&self, phase: Phase, is_upgrade: bool) -> bool {
        self.occasions.contains(&(phase, is_upgrade))
    }
}

pub fn is_hook(object: &Value) -> bool {
    HOOK_ANNOTATIONS.iter().any(|key| object.annotation(key).is_some())
}

fn words<'a>(object: &'a Value, keys: &[&str]) -> impl Iterator<Item = &'a str> + use<'a> {
    keys.iter().find_map(|key| object.annotation(key)).unwrap_or("").split(',').map(str::trim)
}

pub fn sort_out(objects: Vec<Declared>, rendered: &mut Rendered) {
    for mut object in objects {
        let only_word = words(&object.value, &HOOK_ANNOTATIONS).collect::<Vec<_>>().join(",");
        // Argo CD runs this kind in its wave, among the objects, which may need it.
        if only_word == "Sync" {
            object.value.set_metadata("annotations", "towpath.dev/recreate", "true");
        }
        // Helm 2 installed CustomResourceDefinitions by `crd-install`.
        if !is_hook(&object.value) || matches!(only_word.as_str(), "crd-install" | "Sync") {
            rendered.objects.push(object);
            continue;
        }
        let mut occasions = Vec::new();
        for word in words(&object.value, &HOOK_ANNOTATIONS) {
            match word {
                "pre" | "PreSync" => occasions.extend([(Phase::Pre, false), (Phase::Pre, true)]),
                "post" | "Sync" | "PostSync" => occasions.extend([(Phase::Post, false), (Phase::Post, true)]),
                "pre-install" | "pre-upgrade" => occasions.push((Phase::Pre, word == "pre-upgrade")),
                "post-install" | "post-upgrade" => occasions.push((Phase::Post, word == "post-upgrade")),
                "test" | "test-success" | "test-failure" | "pre-rollback" | "post-rollback" | "Skip" => {}
                other => {
                    let problem = Problem::warning(format!(
                        "{} is a `{other}` hook, which Towpath does not run",
                        object.value.id()
                    ));
                    rendered
                        .warnings
                        .push(problem.at(object.location()).hint("do its work by hand when the time comes"));
                }
            }
        }
        let policies: Vec<&str> =
            words(&object.value, &["argocd.argoproj.io/hook-delete-policy", "helm.sh/hook-delete-policy"]).collect();
        let has_policy = |names: [&str; 2]| names.iter().any(|name| policies.contains(name));
        let (delete_on_success, delete_on_failure) =
            (has_policy(["hook-succeeded", "HookSucceeded"]), has_policy(["hook-failed", "HookFailed"]));
        let weight = object.value.annotation("helm.sh/hook-weight").and_then(|weight| weight.trim().parse().ok());
        // What Argo CD skips stays declared, so that it is neither applied nor pruned.
        if !occasions.is_empty() || only_word == "Skip" {
            let weight = weight.unwrap_or_else(|| object.wave());
            let awaits_health = words(&object.value, &HOOK_ANNOTATIONS).any(|word| matches!(word, "post" | "PostSync"));
            rendered.actions.push(Action {
                object,
                occasions,
                weight,
                awaits_health,
                delete_on_success,
                delete_on_failure,
            });
        }
    }
    // Within a weight, what a Job needs comes before the Job.
    rendered.actions.sort_by_cached_key(|action| {
        let id = action.object.value.id();
        (action.weight, id.kind.is_workload(), id.kind.kind.ends_with("Binding"), id.name)
    });
}
