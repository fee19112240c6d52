//! Writes the summary of a review: what a reviewer must not miss, stage by stage.

use std::collections::{BTreeMap, BTreeSet};

use super::text::code;
use crate::review::permission::how_to_allow;
use crate::review::{Review, UndeliveredEdit};
use towpath_core::problem::Problem;
use towpath_core::wording::{count, list};
use towpath_crds::events::Verb;
use towpath_plan::{ServicePlan, Totals};

/// How many items each list may name.
#[derive(Clone, Copy)]
pub struct ListLimits {
    pub ordinary: usize,
    /// The limit for version changes, deletions and holds, which are the last to be left out.
    pub important: usize,
}

fn bullets(items: impl IntoIterator<Item = String>, max_items: usize, noun: &str) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let omitted = items.len().saturating_sub(max_items);
    items.truncate(max_items);
    if omitted > 0 && max_items == 0 {
        items.push(count(omitted, noun));
    } else if omitted > 0 {
        items.push(format!("and {}", count(omitted, &format!("more {noun}"))));
    }
    items.into_iter().map(|item| format!("- {item}\n")).collect()
}

fn section(title: &str, body: String) -> String {
    if body.is_empty() { body } else { format!("\n{title}\n{body}") }
}

pub fn headline(review: &Review) -> String {
    let commit = review.commit.as_ref().map_or("the working tree".to_owned(), |commit| code(format!("{commit:.10}")));
    let subject = match &review.base {
        Some(base) => format!("Merging {commit} into {} at {}", code(&base.name), code(format!("{:.10}", base.commit))),
        None => format!("Syncing {commit}"),
    };
    let totals = review.totals().to_string();
    let outcome = if !review.conflicts.is_empty() {
        "it conflicts with its base"
    } else if !totals.is_empty() {
        &totals
    } else if review.has_failed() {
        "the config is invalid"
    } else if review.withheld.is_empty() {
        "no stage changes"
    } else {
        "not planned yet"
    };
    let project = if review.project.is_empty() { String::new() } else { format!(" for {}", code(&review.project)) };
    format!("### Towpath plan{project}\n\n{subject}: **{outcome}.**\n")
}

pub fn render(review: &Review, limits: ListLimits) -> String {
    let mut text = headline(review);
    let conflicts = bullets(review.conflicts.iter().map(code), limits.ordinary, "file");
    text += &section("**Conflicts.** Merge the base into this branch, or rebase it, to get a plan.", conflicts);
    text += &section("**Errors**", problems(review, true, limits));
    for services in review.services.chunk_by(|one, other| one.stage == other.stage) {
        text += &stage(review, services, limits);
    }
    let unreached = review.unreached.iter().map(|service| unreached(service, limits));
    text += &section(
        "**Edits that reach no stage**",
        bullets(unreached, limits.ordinary.max(limits.important.min(100)), "service"),
    );
    text += &section("**Changed rules and settings**", bullets(review.rules.iter().map(code), limits.ordinary, "file"));
    text += &section("**Warnings**", problems(review, false, limits));
    if !review.drift.is_empty() {
        let names: Vec<String> = review.drift.iter().map(|service| code(service.id())).collect();
        let names = list(&names, limits.ordinary.clamp(1, 10));
        let totals = Totals::of(&review.drift);
        text += &format!(
            "\n**Drift, which is no part of this change.** The cluster differs from the base in {names}: {totals}.\n"
        );
    }
    text + &restrictions(review, limits)
}

/// Lists the errors or the warnings. One cause often fails a service in every stage, and is named only once.
fn problems(review: &Review, are_errors: bool, limits: ListLimits) -> String {
    let mut affected: BTreeMap<&Problem, Vec<String>> =
        review.problems.iter().map(|problem| (problem, Vec::new())).collect();
    for service in &review.services {
        for problem in &service.problems {
            affected.entry(problem).or_default().push(code(service.id()));
        }
    }
    let line = |(problem, services): (&Problem, Vec<String>)| {
        let place = problem.location.as_ref().map(|place| format!("{}: ", code(place))).unwrap_or_default();
        let services = if services.is_empty() { String::new() } else { format!(" (in {})", list(&services, 3)) };
        format!("{place}{}{services}", code(Problem { location: None, ..problem.clone() }))
    };
    let found = affected.into_iter().filter(|(problem, _)| problem.is_error() == are_errors);
    bullets(
        found.map(line),
        limits.ordinary.clamp(usize::from(are_errors), 20),
        if are_errors { "error" } else { "warning" },
    )
}

fn stage(review: &Review, services: &[ServicePlan], limits: ListLimits) -> String {
    let name = services.first().map_or("", |service| &service.stage);
    let is_among = |stages: &[String]| stages.iter().any(|stage| stage == name);
    let title = match name {
        "" => "**Pools**".to_owned(),
        _ if is_among(&review.stages_added) => format!("**Stage {}** is added", code(name)),
        _ if is_among(&review.stages_removed) => format!("**Stage {} is removed**", code(name)),
        _ => format!("**Stage {}**", code(name)),
    };
    let (moving, others): (Vec<&ServicePlan>, Vec<_>) =
        services.iter().partition(|service| service.live_version != service.version);
    let mut body = String::new();
    if name.is_empty() {
        let pools = review.pools.iter().map(|pool| format!("{} {}", code(&pool.name), pool.change()));
        body += &bullets(pools, limits.important, "resized pool");
    }
    body += &bullets(moving.into_iter().map(row), limits.important, "version change");
    body += &bullets(others.into_iter().map(row), limits.ordinary, "changed service");

    let objects = services.iter().filter(|service| !service.has_errors()).flat_map(ServicePlan::visible);
    let lost = objects.filter(|(verb, _)| matches!(verb, Verb::Delete | Verb::Recreate));
    let lost = lost.map(|(verb, change)| format!("**{verb}** {}", code(&change.id)));
    let resources = services.iter().flat_map(|service| &service.resources).filter(|change| change.destroys());
    let destroyed = resources.map(|change| format!("**{}** {}", change.action, code(&change.address)));
    body += &bullets(lost.chain(destroyed), limits.important, "deletion");

    let holds: BTreeSet<(&String, &String)> =
        services.iter().flat_map(|service| &service.holds).map(|hold| (&hold.id, &hold.reason)).collect();
    let hold = |(id, reason): (&String, &String)| match id.as_str() {
        "" => format!("**hold** expected: {}", code(reason)),
        _ => format!("**hold** until {}: {}", code(format!("towpath confirm {id}")), code(reason)),
    };
    body += &bullets(holds.into_iter().map(hold), limits.important, "hold");
    section(&title, body)
}

fn row(service: &ServicePlan) -> String {
    let name = match (service.stage.as_str(), service.service.as_str()) {
        ("", _) => "cluster classes".to_owned(),
        (_, "") => "the stage's own objects".to_owned(),
        (_, name) => code(name),
    };
    let versions = match (service.live_version.as_str(), service.version.as_str()) {
        (old, new) if old == new => String::new(),
        ("", new) => format!(" is new at {}", code(new)),
        (old, "") => format!(" {} is removed", code(old)),
        (old, new) => format!(" {} → {}", code(old), code(new)),
    };
    let totals = if service.has_errors() { "it fails".to_owned() } else { Totals::of([service]).to_string() };
    let mut parts = Vec::new();
    if !totals.is_empty() {
        parts.push(totals);
    }
    parts.extend(service.all_notes().into_iter().take(3).map(code));
    format!("{name}{versions}: {}", parts.join("; "))
}

fn unreached(UndeliveredEdit { service, pins }: &UndeliveredEdit, limits: ListLimits) -> String {
    let pins: Vec<String> =
        pins.iter().map(|(stage, version)| format!("{} at {}", code(stage), code(version))).collect();
    let why = if pins.is_empty() {
        "it is in no stage".to_owned()
    } else {
        format!("all its stages are pinned ({})", list(&pins, limits.ordinary.clamp(1, 6)))
    };
    format!("{}: {why}. A new version delivers the edit.", code(service))
}

fn restrictions(review: &Review, limits: ListLimits) -> String {
    let mut text = section(
        "**Not planned in full**",
        bullets(review.withheld.iter().map(code), limits.ordinary.min(10), "service"),
    );
    if review.is_from_fork {
        text +=
            "\nThis comes from a fork, so it gets only the offline plan: no cluster, no Terraform and no preview.\n";
    } else if review.offline && review.has_changes() {
        text += "\nThis plan is offline: no cluster and no Terraform has checked it.\n";
    }
    if let Some(commit) = &review.commit
        && review.awaits_permission()
    {
        text += &format!("\n{}\n", how_to_allow(commit, review.may_self_allow));
    }
    text
}
