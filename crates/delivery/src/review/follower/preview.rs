//! Requests a pull request's preview stage, and describes its state for the comment.

use std::sync::Arc;

use super::Follower;
use crate::history::format_time;
use crate::review::comment::MAX_STATUS_BYTES;
use crate::review::markdown::text::{code, link};
use crate::review::permission::how_to_allow;
use crate::review::previews::Phase;
use crate::review::proposal::MergeSides;
use crate::review::rollout_state::{self, RolloutState};
use crate::review::{Proposal, Trust};
use towpath_config::{self as config, Project, preview_stage};
use towpath_core::problem::{Problem, Reason, Result};
use towpath_core::wording::count;
use towpath_forge::Pull;
use towpath_io::threads::blocking;

/// Returns the base's settings for previews, if the pull request has the label that they name.
fn settings_for<'a>(base: &'a Project, pull: &Pull) -> Option<&'a config::Previews> {
    base.previews
        .as_ref()
        .filter(|previews| pull.labels.iter().any(|label| label.eq_ignore_ascii_case(&previews.label)))
}

/// Refuses a preview that would decrypt a SOPS file for a commit that is not allowed. Whatever the pull request puts
/// into the preview can read every Secret there, also those of unchanged services.
fn check_decryption(preview: &Project, sides: &MergeSides, trust: Trust) -> Result<()> {
    if trust == Trust::Allowed || (sides.touched.is_empty() && sides.edited.is_empty()) {
        return Ok(());
    }
    let inputs = preview.placements.values().flat_map(|placement| &placement.inputs);
    match inputs.flat_map(|inputs| inputs.encrypted_files()).next() {
        Some(file) => {
            let message = format!("it would decrypt {}, so it waits for someone to allow this commit", file.path);
            Err(Problem::new(message).because(Reason::NotAllowed))
        }
        None => Ok(()),
    }
}

/// Makes the project that a preview runs, or says why it cannot have one. This blocks.
fn preview_project(
    proposal: &Proposal,
    settings: &config::Previews,
    pull: &Pull,
    trust: Trust,
) -> Result<Arc<Project>> {
    if trust == Trust::Fork {
        return Err(Problem::new("it waits for someone to allow this commit").hint("the plan says how"));
    }
    let Ok(sides) = &proposal.sides else {
        return Err(
            Problem::new("this commit conflicts with its base, or is invalid").hint("mend what the plan reports")
        );
    };
    sides.merged.snapshot.check_commit(&pull.head)?;
    let preview = settings.project(pull.number, (&sides.base, &sides.merged), &sides.edited, &pull.head)?;
    check_decryption(&preview, sides, trust)?;
    Ok(Arc::new(preview))
}

/// Says where a preview runs, in words that continue a sentence.
fn location(project: &Project) -> Option<String> {
    let stage = project.stages.first()?;
    let mut text = format!(" in namespace {}", code(&stage.namespace));
    if let Some(secret) = stage.cluster.secret() {
        text += &format!(" of the cluster whose kubeconfig is the Secret {}", code(secret));
    }
    Some(text)
}

impl Follower {
    pub(super) fn does_preview_await_permission(&self) -> bool {
        matches!(&self.preview, Some(Err(problem)) if problem.reason == Some(Reason::NotAllowed))
    }

    /// Ends the preview if the pull request has lost its label. This runs before the plan, because the plan may fail.
    pub(super) fn release_unless_wanted(&mut self, pull: &Pull) -> Result<()> {
        if settings_for(&*self.base()?, pull).is_none() {
            self.shared.previews.release(self.number);
            self.preview = None;
        }
        Ok(())
    }

    /// Requests the preview if the pull request has the label. Returns the comment's text about it, and whether it is
    /// still changing.
    pub(super) async fn update_preview(&mut self, pull: &Pull, trust: Trust) -> Result<(String, bool)> {
        let Some(planned) = &self.planned else { return Ok((String::new(), false)) };
        let base = planned.base.clone();
        let proposal = planned.proposal.clone();
        let number = self.number;
        let Some(settings) = settings_for(&base, pull).cloned() else { return Ok((String::new(), false)) };
        if self.preview.is_none() {
            let settings = settings.clone();
            let pull = pull.clone();
            self.preview = Some(blocking(move || preview_project(&proposal, &settings, &pull, trust)).await?);
        }
        let previews = &self.shared.previews;
        let obstacle = match self.preview.clone() {
            Some(Ok(project)) => {
                if previews.request(number, &pull.head, project, &settings) {
                    None
                } else {
                    Some(format!(
                        "it waits for a place, since the project allows {}",
                        count(settings.maximum, "preview")
                    ))
                }
            }
            Some(Err(problem)) => Some(problem.to_string()),
            None => None,
        };
        let title = format!("### Preview {}\n\n", code(preview_stage(number)));
        let (text, is_changing) = match (previews.phase(number), obstacle) {
            (Phase::Running(term, project), obstacle) => {
                let placements = project.iter().flat_map(|project| project.placements.values());
                let states = placements
                    .map(|placement| (placement.id.clone(), RolloutState::of(placement, &self.shared.progress_tracker)))
                    .collect();
                let place = project.as_deref().and_then(location);
                let address =
                    settings.url(number).map(|url| format!("**{}.** ", link("Open the preview", url.as_str())));
                let stuck = obstacle.map(|why| format!("It does not follow the newest commit: {}.\n\n", code(why)));
                let text = format!(
                    "{}It runs {}{}, until {} or until this pull request closes.\n\n{}{}",
                    address.unwrap_or_default(),
                    code(format!("{:.10}", term.head)),
                    place.unwrap_or_default(),
                    format_time(term.expires),
                    stuck.unwrap_or_default(),
                    rollout_state::lines(&states, |_| 0, MAX_STATUS_BYTES - 2500),
                );
                (text, !states.values().all(RolloutState::is_final))
            }
            (_, Some(why)) => (format!("There is none: {}.\n", code(why)), false),
            (Phase::Removing, _) => ("Its time has run out, and it is being removed.\n".to_owned(), true),
            _ => (
                "Its time has run out. A new commit brings it back, as does setting the label anew.\n".to_owned(),
                false,
            ),
        };
        let mut status_text = title + &text;
        if self.does_preview_await_permission() {
            status_text += &format!("\n{}\n", how_to_allow(&pull.head, self.shared.pulls.forge.may_self_allow));
        }
        Ok((status_text, is_changing))
    }
}
