//! The diffs, folded. One that is the same in several stages appears once.

use std::collections::HashMap;

use super::text::{code, diff_block, html_code};
use crate::review::Review;
use towpath_core::wording::clipped;
use towpath_core::wording::list;
use towpath_plan::ServicePlan;

/// From whole diffs to their first lines: how many lines, and how long each may be.
const CUTS: [(usize, usize); 4] = [(usize::MAX, usize::MAX), (300, 400), (60, 200), (15, 200)];

struct Fold {
    title: String,
    stages: Vec<String>,
    note: Option<String>,
    lines: Vec<String>,
}

/// The folds that fit into `room` bytes, and whether they are all there and whole.
pub fn render(review: &Review, room: usize) -> (String, bool) {
    let folds: Vec<Fold> = folds(&review.services, "").into_iter().chain(folds(&review.drift, "Drift: ")).collect();
    let mut texts = Vec::new();
    for (index, cut) in CUTS.into_iter().enumerate() {
        texts = folds.iter().map(|fold| fold.render(cut)).collect();
        if texts.iter().map(String::len).sum::<usize>() <= room {
            return (texts.concat(), index == 0);
        }
    }
    let mut left = room;
    texts.retain(|text| left.checked_sub(text.len()).inspect(|rest| left = *rest).is_some());
    (texts.concat(), false)
}

fn folds(services: &[ServicePlan], prefix: &str) -> Vec<Fold> {
    let (mut folds, mut places) = (Vec::<Fold>::new(), HashMap::new());
    for service in services.iter().filter(|service| !service.has_errors()) {
        let owner =
            if service.service.is_empty() { String::new() } else { format!("{}: ", html_code(&service.service)) };
        let objects = service.visible().map(|(verb, change)| {
            let title = format!("{verb} {}", html_code(format!("{} {}", change.id.kind, change.id.name)));
            (title, change.note.clone(), change.diff.lines().map(str::to_owned).collect(), change.id.namespace.as_str())
        });
        let terraform = service.resources.iter().flat_map(|change| {
            let mark = if change.destroys() { '-' } else { '+' };
            std::iter::once(format!("{mark} {change}")).chain(change.details.iter().map(|line| format!("    {line}")))
        });
        let terraform =
            (!service.resources.is_empty()).then(|| ("Terraform's plan".to_owned(), None, terraform.collect(), ""));
        for (title, note, lines, namespace) in objects.chain(terraform) {
            let fold = Fold { title: format!("{prefix}{owner}{title}"), stages: Vec::new(), note, lines };
            let place = *places.entry(fold.identity(namespace)).or_insert(folds.len());
            folds.extend((place == folds.len()).then_some(fold));
            folds[place].stages.extend((!service.stage.is_empty()).then(|| html_code(&service.stage)));
        }
    }
    folds
}

impl Fold {
    /// Leaves out line numbers and the stage's namespace, so that one change in two stages counts as the same.
    fn identity(&self, namespace: &str) -> (String, Option<String>, Vec<String>) {
        let own = format!("  namespace: {namespace}");
        let telling = self.lines.iter().filter(|line| !line.starts_with("@@") && line.get(1..) != Some(&own));
        (self.title.clone(), self.note.clone(), telling.cloned().collect())
    }

    fn render(&self, (most, longest): (usize, usize)) -> String {
        let stages = if self.stages.is_empty() { String::new() } else { format!(" in {}", list(&self.stages, 8)) };
        let left = self.lines.len().saturating_sub(most);
        let lines: Vec<String> = self
            .lines
            .iter()
            .take(most)
            .map(|line| clipped(line, longest))
            .chain((left > 0).then(|| format!("… and {left} more lines")))
            .collect();
        let note = self.note.as_ref().map(|note| format!("{}\n\n", code(note))).unwrap_or_default();
        let diff = if lines.is_empty() { String::new() } else { diff_block(lines.iter().map(String::as_str)) };
        format!("\n<details><summary>{}{stages}</summary>\n\n{note}{diff}\n</details>\n", self.title)
    }
}
