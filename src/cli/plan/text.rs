//! Prints a plan as text for the terminal.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::Style;

use crate::cli::output::{self, BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, paint};
use towpath_core::wording::list;
use towpath_crds::events::Verb;
use towpath_delivery::review::{Review, UndeliveredEdit};
use towpath_plan::{ServicePlan, Totals};
use towpath_terraform::Action;

pub fn print_changes(review: &Review) {
    let print_stages = |services: &[ServicePlan]| {
        for stage in services.chunk_by(|a, b| a.stage == b.stage) {
            print_stage(stage, review);
        }
    };
    if !review.drift.is_empty() {
        output::line(
            paint(YELLOW.bold(), "Drift: the cluster differs from the base already. This is no part of the change.")
                + "\n",
        );
        print_stages(&review.drift);
        output::line(paint(YELLOW.bold(), format!("End of drift: {}.", Totals::of(&review.drift))) + "\n");
    }
    print_stages(&review.services);
    for pool in &review.pools {
        output::line(paint(PLAIN, format!("Pool {} {}.", pool.name, pool.change())));
    }
    for UndeliveredEdit { service, pins } in &review.unreached {
        let pins: Vec<String> = pins.iter().map(|(stage, version)| format!("{stage} at {version}")).collect();
        let why =
            if pins.is_empty() { "it is in none".to_owned() } else { format!("all are pinned ({})", list(&pins, 6)) };
        output::line(paint(
            PLAIN,
            format!("The edit to {service} reaches no stage: {why}. A new version delivers it."),
        ));
    }
    if !review.rules.is_empty() {
        output::line(paint(PLAIN, format!("Rules and settings change in {}.", list(&review.rules, 8))));
    }
    for withheld in &review.withheld {
        output::line(paint(YELLOW, format!("{withheld}.")));
    }
    let (expected, named): (Vec<_>, Vec<_>) =
        review.services.iter().flat_map(|service| &service.holds).partition(|hold| hold.id.is_empty());
    for reason in expected.iter().map(|hold| &hold.reason).collect::<BTreeSet<_>>() {
        output::line(format!("{} {}", paint(YELLOW.bold(), "Hold expected:"), paint(PLAIN, reason)));
    }
    print_holds(&named.iter().map(|hold| (hold.id.clone(), hold.reason.clone())).collect());
}

pub fn print_totals(review: &Review) {
    let line = match review.totals().to_string() {
        totals if totals.is_empty() && review.has_failed() => return,
        totals if totals.is_empty() => "No changes.".to_owned(),
        totals => format!("Plan: {totals}."),
    };
    output::line(paint(BOLD, line));
}

pub fn mark(verb: Verb) -> (Style, &'static str) {
    match verb {
        Verb::Create => (GREEN, "+"),
        Verb::Update | Verb::Adopt | Verb::Move => (YELLOW, "~"),
        Verb::Recreate => (RED, "!"),
        Verb::Delete => (RED, "-"),
        Verb::Release => (CYAN, "="),
        Verb::Run => (CYAN, ">"),
    }
}

fn print_stage(services: &[ServicePlan], review: &Review) {
    let mut text = String::new();
    for service in services
        .iter()
        .filter(|service| !service.has_errors() && (service.has_changes() || !service.all_notes().is_empty()))
    {
        let versions = match (service.live_version.as_str(), service.version.as_str()) {
            ("", "") => String::new(),
            ("", new) => format!("  new at {new}"),
            (old, "") => format!("  {old} -> removed"),
            (old, new) if old == new => format!("  {new}"),
            (old, new) => format!("  {old} -> {new}"),
        };
        let name = output::row_name(&service.stage, &service.service);
        text += &format!("  {}{}\n", paint(BOLD, name), paint(CYAN, versions));
        for (verb, change) in service.visible() {
            let (style, sign) = mark(verb);
            let note = change.note.as_ref().map(|note| paint(DIM, format!("  ({note})"))).unwrap_or_default();
            let held: String = change
                .holds
                .iter()
                .map(|hold| {
                    paint(
                        YELLOW.bold(),
                        format!("  [held: {}]", if hold.id.is_empty() { "expected" } else { &hold.id }),
                    )
                })
                .collect();
            text += &format!("    {}{note}{held}\n", paint(style.bold(), format!("{sign} {verb} {}", change.id)));
            text += &output::diff(&change.diff, "        ");
        }
        for change in &service.resources {
            let (style, sign) = mark(match change.action {
                Action::Create => Verb::Create,
                Action::Update | Action::Import => Verb::Update,
                Action::Replace => Verb::Recreate,
                Action::Destroy => Verb::Delete,
                Action::Forget => Verb::Release,
            });
            text += &format!("    {}\n", paint(style.bold(), format!("{sign} {change}")));
            text += &output::diff(&change.details.join("\n"), "        ");
        }
        for note in service.all_notes() {
            text += &format!("    {}\n", paint(DIM, note));
        }
    }
    if let Some(first) = services.first()
        && !text.is_empty()
    {
        let title = match &first.stage {
            name if name.is_empty() => "Pools".to_owned(),
            name if review.stages_added.contains(name) => format!("Stage {name} (added)"),
            name if review.stages_removed.contains(name) => format!("Stage {name} (removed)"),
            name => format!("Stage {name}"),
        };
        output::line(format!("{}\n{text}", paint(BOLD.underline(), title)));
    }
}

pub fn print_holds(holds: &BTreeMap<String, String>) {
    for (id, reason) in holds {
        output::line(format!(
            "{} {}\n  To go ahead: towpath confirm {id}",
            paint(YELLOW.bold(), format!("Hold {id}:")),
            paint(output::PLAIN, reason)
        ));
    }
}
