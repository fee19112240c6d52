//! Asks for a pull request's preview, and says how it stands.

use std::sync::Arc;

use super::Follower;
use crate::history::format_time;
use crate::review::Trust;
use crate::review::comment::LONGEST_NEWS;
use crate::review::markdown::text::{code, link};
use crate::review::permission::how_to_allow;
use crate::review::previews::Phase;
use crate::review::proposal::Sides;
use crate::review::states::{self, State};
use towpath_config::{self as config, Project, preview_stage};
use towpath_core::problem::{Problem, Reason, Result};
use towpath_core::wording::count;
use towpath_forge::Pull;
use towpath_io::threads::blocking;

/// The base's settings for previews, if the pull request has the label that they name.
fn settings_for<'a>(base: &'a Project, pull: &Pull) -> Option<&'a config::Previews> {
    base.previews
        .as_ref()
        .filter(|previews| pull.labels.iter().any(|label| label.eq_ignore_ascii_case(&previews.label)))
}

/// Whatever the pull request puts into the preview can read every Secret there, also those of unchanged services.
fn check_decryption(preview: &Project, sides: &Sides, trust: Trust) -> Result<()> {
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

impl Follower {
    pub(super) fn does_preview_await_permission(&self) -> bool {
        matches!(&self.preview, Some(Err(problem)) if problem.reason == Some(Reason::NotAllowed))
    }

    /// This comes before the plan, which may fail.
    pub(super) fn release_unless_wanted(&mut self, pull: &Pull) -> Result<()> {
        if settings_for(&*self.base()?, pull).is_none() {
            self.shared.previews.release(self.number);
            self.preview = None;
        }
        Ok(())
    }

    /// What to say of it, and whether that is about to change by itself.
    pub(super) async fn tend_preview(&mut self, pull: &Pull, trust: Trust) -> Result<(String, bool)> {
        let Some(planned) = &self.planned else { return Ok((String::new(), false)) };
        let (base, proposal, number) = (planned.base.clone(), planned.proposal.clone(), self.number);
        let Some(settings) = settings_for(&base, pull).cloned() else { return Ok((String::new(), false)) };
        if self.preview.is_none() {
            let (settings, head) = (settings.clone(), pull.head.clone());
            let make = move || match &proposal.sides {
                _ if trust == Trust::Stranger => {
                    Err(Problem::new("it waits for someone to allow this commit").hint("the plan says how"))
                }
                Ok(sides) => {
                    sides.merged.snapshot.check_commit(&head)?;
                    let preview = settings.project(number, (&sides.base, &sides.merged), &sides.edited, &head)?;
                    check_decryption(&preview, sides, trust)?;
                    Ok(Arc::new(preview))
                }
                Err(_) => Err(Problem::new("this commit conflicts with its base, or is invalid")
                    .hint("mend what the plan reports")),
            };
            self.preview = Some(blocking(make).await?);
        }
        let previews = &self.shared.previews;
        let obstacle = match self.preview.clone() {
            Some(Ok(project)) => (!previews.want(number, &pull.head, project, &settings)).then(|| {
                format!("it waits for a place, since the project allows {}", count(settings.maximum, "preview"))
            }),
            other => other.and_then(Result::err).map(|problem| problem.to_string()),
        };
        let title = format!("### Preview {}\n\n", code(preview_stage(number)));
        let (text, is_in_motion) = match (previews.phase(number), obstacle) {
            (Phase::Running(term, project), obstacle) => {
                let placements = project.iter().flat_map(|project| project.placements.values());
                let states = placements
                    .map(|placement| (placement.id.clone(), State::of(placement, &self.shared.standings)))
                    .collect();
                let place = project.as_ref().and_then(|project| project.stages.first()).map(|stage| {
                    match stage.cluster.secret() {
                        Some(secret) => format!(
                            " in namespace {} of the cluster whose kubeconfig is the Secret {}",
                            code(&stage.namespace),
                            code(secret)
                        ),
                        None => format!(" in namespace {}", code(&stage.namespace)),
                    }
                });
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
                    states::lines(&states, |_| 0, LONGEST_NEWS - 2500),
                );
                (text, !states.values().all(State::is_final))
            }
            (_, Some(why)) => (format!("There is none: {}.\n", code(why)), false),
            (Phase::Removing, _) => ("Its time has run out, and it is being removed.\n".to_owned(), true),
            _ => (
                "Its time has run out. A new commit brings it back, as does setting the label anew.\n".to_owned(),
                false,
            ),
        };
        let mut news = title + &text;
        if self.does_preview_await_permission() {
            news += &format!("\n{}\n", how_to_allow(&pull.head, self.shared.pulls.forge.may_self_allow));
        }
        Ok((news, is_in_motion))
    }
}
