//! What a reviewer must not miss, by stage.

use std::collections::{BTreeMap, BTreeSet};

use super::text::code;
use crate::review::permission::how_to_allow;
use crate::review::{Review, Unreached};
use towpath_core::problem::Problem;
use towpath_core::wording::{count, list};
use towpath_crds::events::Verb;
use towpath_plan::{ServicePlan, Totals};

/// How many items each list may name.
#[derive(Clone, Copy)]
pub struct Room {
    pub ordinary: usize,
    /// Versions that move, deletions and holds.
    pub vital: usize,
}

fn bullets(items: impl IntoIterator<Item = String>, most: usize, noun: &str) -> String {
    let items: Vec<String> = items.into_iter().collect();
    let left = items.len().saturating_sub(most);
    let rest = (left > 0)
        .then(|| if most == 0 { count(left, noun) } else { format!("and {}", count(left, &format!("more {noun}"))) });
    items.into_iter().take(most).chain(rest).map(|item| format!("- {item}\n")).collect()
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
    let gist = match review.totals().to_string() {
        _ if !review.conflicts.is_empty() => "it conflicts with its base".to_owned(),
        totals if totals.is_empty() && review.has_failed() => "the config is invalid".to_owned(),
        totals if totals.is_empty() && review.withheld.is_empty() => "no stage changes".to_owned(),
        totals if totals.is_empty() => "not planned yet".to_owned(),
        totals => totals,
    };
    let project = if review.project.is_empty() { String::new() } else { format!(" for {}", code(&review.project)) };
    format!("### Towpath plan{project}\n\n{subject}: **{gist}.**\n")
}

pub fn render(review: &Review, room: Room) -> String {
    let mut text = headline(review);
    let conflicts = bullets(review.conflicts.iter().map(code), room.ordinary, "file");
    text += &section("**Conflicts.** Merge the base into this branch, or rebase it, to get a plan.", conflicts);
    text += &section("**Errors**", problems(review, true, room));
    for services in review.services.chunk_by(|one, other| one.stage == other.stage) {
        text += &stage(review, services, room);
    }
    let unreached = review.unreached.iter().map(|service| unreached(service, room));
    text += &section(
        "**Edits that reach no stage**",
        bullets(unreached, room.ordinary.max(room.vital.min(100)), "service"),
    );
    text += &section("**Changed rules and settings**", bullets(review.rules.iter().map(code), room.ordinary, "file"));
    text += &section("**Warnings**", problems(review, false, room));
    if !review.drift.is_empty() {
        let names: Vec<String> = review.drift.iter().map(|service| code(service.id())).collect();
        let (totals, names) = (Totals::of(&review.drift), list(&names, room.ordinary.clamp(1, 10)));
        text += &format!(
            "\n**Drift, which is no part of this change.** The cluster differs from the base in {names}: {totals}.\n"
        );
    }
    text + &limits(review, room)
}

/// One cause often fails a service in every stage, and is named once.
fn problems(review: &Review, are_errors: bool, room: Room) -> String {
    let mut affected: BTreeMap<&Problem, Vec<String>> =
        review.problems.iter().map(|problem| (problem, Vec::new())).collect();
    for service in &review.services {
        service.problems.iter().for_each(|problem| affected.entry(problem).or_default().push(code(service.id())));
    }
    let line = |(problem, services): (&Problem, Vec<String>)| {
        let place = problem.location.as_ref().map(|place| format!("{}: ", code(place))).unwrap_or_default();
        let services = if services.is_empty() { String::new() } else { format!(" (in {})", list(&services, 3)) };
        format!("{place}{}{services}", code(Problem { location: None, ..problem.clone() }))
    };
    let found = affected.into_iter().filter(|(problem, _)| problem.is_error() == are_errors);
    bullets(
        found.map(line),
        room.ordinary.clamp(usize::from(are_errors), 20),
        if are_errors { "error" } else { "warning" },
    )
}

fn stage(review: &Review, services: &[ServicePlan], room: Room) -> String {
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
    let mut body = bullets(
        review.pools.iter().filter(|_| name.is_empty()).map(|pool| format!("{} {}", code(&pool.name), pool.change())),
        room.vital,
        "resized pool",
    );
    body += &bullets(moving.into_iter().map(row), room.vital, "version change");
    body += &bullets(others.into_iter().map(row), room.ordinary, "changed service");

    let objects = services.iter().filter(|service| !service.has_errors()).flat_map(ServicePlan::visible);
    let lost = objects.filter(|(verb, _)| matches!(verb, Verb::Delete | Verb::Recreate));
    let lost = lost.map(|(verb, change)| format!("**{verb}** {}", code(&change.id)));
    let resources = services.iter().flat_map(|service| &service.resources).filter(|change| change.destroys());
    let destroyed = resources.map(|change| format!("**{}** {}", change.action, code(&change.address)));
    body += &bullets(lost.chain(destroyed), room.vital, "deletion");

    let holds: BTreeSet<(&String, &String)> =
        services.iter().flat_map(|service| &service.holds).map(|hold| (&hold.id, &hold.reason)).collect();
    let hold = |(id, reason): (&String, &String)| match id.as_str() {
        "" => format!("**hold** expected: {}", code(reason)),
        _ => format!("**hold** until {}: {}", code(format!("towpath confirm {id}")), code(reason)),
    };
    body += &bullets(holds.into_iter().map(hold), room.vital, "hold");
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
    let notes = service.all_notes().into_iter().take(3).map(code);
    let parts: Vec<String> = Some(totals).filter(|totals| !totals.is_empty()).into_iter().chain(notes).collect();
    format!("{name}{versions}: {}", parts.join("; "))
}

fn unreached(Unreached { service, pins }: &Unreached, room: Room) -> String {
    let pins: Vec<String> =
        pins.iter().map(|(stage, version)| format!("{} at {}", code(stage), code(version))).collect();
    let why = if pins.is_empty() {
        "it is in no stage".to_owned()
    } else {
        format!("all its stages are pinned ({})", list(&pins, room.ordinary.clamp(1, 6)))
    };
    format!("{}: {why}. A new version delivers the edit.", code(service))
}

fn limits(review: &Review, room: Room) -> String {
    let mut text =
        section("**Not planned in full**", bullets(review.withheld.iter().map(code), room.ordinary.min(10), "service"));
    if review.is_from_stranger {
        text +=
            "\nThis comes from a fork, so it gets only the offline plan: no cluster, no Terraform and no preview.\n";
    } else if review.offline && review.has_changes() {
        text += "\nThis plan is offline: no cluster and no Terraform has checked it.\n";
    }
    if let Some(commit) = review.commit.as_ref().filter(|_| review.awaits_permission()) {
        text += &format!("\n{}\n", how_to_allow(commit, review.may_self_allow));
    }
    text
}
