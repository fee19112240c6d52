//! Writes a review's diffs as collapsed sections. A diff that is the same in several stages appears once.

use std::collections::HashMap;

use super::text::{code, diff_block, html_code};
use crate::review::Review;
use towpath_core::wording::clipped;
use towpath_core::wording::list;
use towpath_plan::ServicePlan;

/// The limits to try in turn, until the diffs fit. Each is a number of lines and a length of line.
const DIFF_LIMITS: [(usize, usize); 4] = [(usize::MAX, usize::MAX), (300, 400), (60, 200), (15, 200)];

struct DiffSection {
    title: String,
    stages: Vec<String>,
    note: Option<String>,
    lines: Vec<String>,
}

/// Returns the sections that fit into `max_bytes`, and whether nothing was left out.
pub fn render(review: &Review, max_bytes: usize) -> (String, bool) {
    let sections: Vec<DiffSection> =
        sections(&review.services, "").into_iter().chain(sections(&review.drift, "Drift: ")).collect();
    let mut texts = Vec::new();
    for (index, cut) in DIFF_LIMITS.into_iter().enumerate() {
        texts = sections.iter().map(|section| section.render(cut)).collect();
        if texts.iter().map(String::len).sum::<usize>() <= max_bytes {
            return (texts.concat(), index == 0);
        }
    }
    let mut fitting = String::new();
    for text in texts {
        if fitting.len() + text.len() <= max_bytes {
            fitting += &text;
        }
    }
    (fitting, false)
}

fn sections(services: &[ServicePlan], prefix: &str) -> Vec<DiffSection> {
    let mut sections: Vec<DiffSection> = Vec::new();
    let mut positions = HashMap::new();
    for service in services.iter().filter(|service| !service.has_errors()) {
        let owner =
            if service.service.is_empty() { String::new() } else { format!("{}: ", html_code(&service.service)) };
        let mut add = |title: &str, note: Option<String>, lines: Vec<String>, namespace: &str| {
            let section = DiffSection { title: format!("{prefix}{owner}{title}"), stages: Vec::new(), note, lines };
            let position = *positions.entry(section.identity(namespace)).or_insert(sections.len());
            if position == sections.len() {
                sections.push(section);
            }
            if !service.stage.is_empty() {
                sections[position].stages.push(html_code(&service.stage));
            }
        };
        for (verb, change) in service.visible() {
            let title = format!("{verb} {}", html_code(format!("{} {}", change.id.kind, change.id.name)));
            add(&title, change.note.clone(), change.diff.lines().map(str::to_owned).collect(), &change.id.namespace);
        }
        if !service.resources.is_empty() {
            add("Terraform's plan", None, terraform_lines(service), "");
        }
    }
    sections
}

fn terraform_lines(service: &ServicePlan) -> Vec<String> {
    let mut lines = Vec::new();
    for change in &service.resources {
        let mark = if change.destroys() { '-' } else { '+' };
        lines.push(format!("{mark} {change}"));
        lines.extend(change.details.iter().map(|line| format!("    {line}")));
    }
    lines
}

impl DiffSection {
    /// Returns what two sections must share to be shown as one. It leaves out line numbers and the stage's namespace,
    /// which differ between stages.
    fn identity(&self, namespace: &str) -> (String, Option<String>, Vec<String>) {
        let own = format!("  namespace: {namespace}");
        let compared_lines = self.lines.iter().filter(|line| !line.starts_with("@@") && line.get(1..) != Some(&own));
        (self.title.clone(), self.note.clone(), compared_lines.cloned().collect())
    }

    fn render(&self, (max_lines, max_line_length): (usize, usize)) -> String {
        let stages = if self.stages.is_empty() { String::new() } else { format!(" in {}", list(&self.stages, 8)) };
        let mut lines: Vec<String> =
            self.lines.iter().take(max_lines).map(|line| clipped(line, max_line_length)).collect();
        if self.lines.len() > max_lines {
            lines.push(format!("… and {} more lines", self.lines.len() - max_lines));
        }
        let note = self.note.as_ref().map(|note| format!("{}\n\n", code(note))).unwrap_or_default();
        let diff = if lines.is_empty() { String::new() } else { diff_block(lines.iter().map(String::as_str)) };
        format!("\n<details><summary>{}{stages}</summary>\n\n{note}{diff}\n</details>\n", self.title)
    }
}
