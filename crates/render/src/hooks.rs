//! Separates hooks from ordinary objects. Helm's and Argo CD's hook annotations count, as does `towpath.dev/hook`.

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
        f.write_str(match self {
            Self::Pre => "pre-hook",
            Self::Post => "post-hook",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Install,
    Upgrade,
}

/// A hook: an object that runs before or after the service's other objects are applied.
#[derive(Clone)]
pub struct Action {
    pub object: Declared,
    /// The hook runs at each of these.
    triggers: Vec<(Phase, Operation)>,
    weight: i64,
    /// The hook waits until the service is healthy. Helm's post-hooks do not, because a chart's Pods may need their
    /// work in order to become healthy.
    pub awaits_health: bool,
    pub delete_on_success: bool,
    pub delete_on_failure: bool,
}

impl Action {
    pub fn runs_in(&self, phase: Phase, is_upgrade: bool) -> bool {
        let operation = if is_upgrade { Operation::Upgrade } else { Operation::Install };
        self.triggers.contains(&(phase, operation))
    }
}

pub fn is_hook(object: &Value) -> bool {
    HOOK_ANNOTATIONS.iter().any(|key| object.annotation(key).is_some())
}

/// Returns the comma-separated words of the first of these annotations that the object has.
fn words<'a>(object: &'a Value, keys: &[&str]) -> impl Iterator<Item = &'a str> + use<'a> {
    keys.iter().find_map(|key| object.annotation(key)).unwrap_or("").split(',').map(str::trim)
}

/// Returns when the hook runs, and warns of each hook type that Towpath does not support.
fn triggers_of(hook: &Declared, warnings: &mut Vec<Problem>) -> Vec<(Phase, Operation)> {
    use Operation::{Install, Upgrade};

    let mut triggers = Vec::new();
    for word in words(&hook.value, &HOOK_ANNOTATIONS) {
        match word {
            "pre" | "PreSync" => triggers.extend([(Phase::Pre, Install), (Phase::Pre, Upgrade)]),
            "post" | "Sync" | "PostSync" => triggers.extend([(Phase::Post, Install), (Phase::Post, Upgrade)]),
            "pre-install" => triggers.push((Phase::Pre, Install)),
            "pre-upgrade" => triggers.push((Phase::Pre, Upgrade)),
            "post-install" => triggers.push((Phase::Post, Install)),
            "post-upgrade" => triggers.push((Phase::Post, Upgrade)),
            "test" | "test-success" | "test-failure" | "pre-rollback" | "post-rollback" | "Skip" => {}
            other => {
                let message = format!("{} is a `{other}` hook, which Towpath does not run", hook.value.id());
                let warning = Problem::warning(message).at(hook.location());
                warnings.push(warning.hint("do its work by hand when the time comes"));
            }
        }
    }
    triggers
}

fn to_action(object: Declared, triggers: Vec<(Phase, Operation)>) -> Action {
    let policies: Vec<&str> =
        words(&object.value, &["argocd.argoproj.io/hook-delete-policy", "helm.sh/hook-delete-policy"]).collect();
    let delete_on_success = policies.contains(&"hook-succeeded") || policies.contains(&"HookSucceeded");
    let delete_on_failure = policies.contains(&"hook-failed") || policies.contains(&"HookFailed");
    let helm_weight = object.value.annotation("helm.sh/hook-weight").and_then(|weight| weight.trim().parse().ok());
    let weight = helm_weight.unwrap_or_else(|| object.wave());
    let awaits_health = words(&object.value, &HOOK_ANNOTATIONS).any(|word| matches!(word, "post" | "PostSync"));
    Action { object, triggers, weight, awaits_health, delete_on_success, delete_on_failure }
}

/// Puts each object into `rendered.objects` or `rendered.actions`. Hooks that never run, such as tests, are dropped.
pub fn separate_hooks(objects: Vec<Declared>, rendered: &mut Rendered) {
    for mut object in objects {
        let hook_types = words(&object.value, &HOOK_ANNOTATIONS).collect::<Vec<_>>().join(",");
        // Argo CD runs a `Sync` hook in its wave, among the objects, which may need it.
        if hook_types == "Sync" {
            object.value.set_metadata("annotations", "towpath.dev/recreate", "true");
        }
        // Older charts mark CustomResourceDefinitions with `crd-install`. Treating those as hooks would prune them.
        if !is_hook(&object.value) || matches!(hook_types.as_str(), "crd-install" | "Sync") {
            rendered.objects.push(object);
            continue;
        }
        let triggers = triggers_of(&object, &mut rendered.warnings);
        // What Argo CD skips stays declared, so that it is neither applied nor pruned.
        if !triggers.is_empty() || hook_types == "Skip" {
            rendered.actions.push(to_action(object, triggers));
        }
    }
    // Within a weight, what a Job needs comes before the Job.
    rendered.actions.sort_by_cached_key(|action| {
        let id = action.object.value.id();
        (action.weight, id.kind.is_workload(), id.kind.kind.ends_with("Binding"), id.name)
    });
}
