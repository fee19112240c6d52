//! Writes a version to the repository: first its commit, and then its tag.
//!
//! The branch goes first, since a tag that no branch holds would be delivered with nothing to show for it. Git servers
//! need not take the two together, so the commit also reserves the version until its tag arrives. Of several
//! publishers, only the first to move the branch commits anything.

use chrono::{TimeDelta, Utc};

use super::content::{Content, commit_subject};
use super::publish::SuppliedFiles;
use super::{NO_DELIVERY, Publication};
use towpath_core::problem::{Problem, Result};
use towpath_git::{Draft, Edits, Files, Origin, Snapshot};

/// A publisher that has not pushed its tag after this long has failed, and the version is free again.
const RESERVATION_MINUTES: i64 = 10;

/// How far the version is after the write to the branch.
enum Progress {
    /// This commit has the version's tag already.
    Tagged(String),
    /// This earlier commit has the same content, and lacks only the tag.
    Reserved(String),
    /// The head has the version. These were the service's files before.
    Committed { replaced: Files },
}

impl Publication {
    /// Returns the version's commit, and whether this call made the version.
    pub(super) fn commit_and_tag(&self, target: &Origin, supplied: Option<&SuppliedFiles>) -> Result<(String, bool)> {
        let written = target.write(&self.author, |base| {
            let content = self.content(supplied, base)?;
            let (draft, progress) = self.draft(target, base, &content, supplied)?;
            Ok((draft, (content, progress)))
        })?;
        let (content, progress) = written.verdict;
        let commit = match &progress {
            Progress::Tagged(commit) => return Ok((commit.clone(), false)),
            Progress::Reserved(commit) => commit.clone(),
            Progress::Committed { .. } => written.head.ok_or_else(|| no_commit_yet(target))?,
        };

        let note = if self.delivers { String::new() } else { format!("\n{NO_DELIVERY}\n") };
        let message = format!("{} {}\n{note}", self.service, self.version);
        let Err(refusal) = target.tag(&self.tag(), &commit, &message, &self.author) else {
            return Ok((commit, true));
        };

        let newest = target.snapshot_to_build_on()?;
        if newest.tagged_commit(&self.tag())?.is_none() {
            let first_step = refusal.hint.as_deref().unwrap_or("fix that");
            let hint = format!("{first_step}; the commit is made, and the same command again adds the tag");
            return Err(refusal.hint(hint));
        }
        match (self.existing(&newest, &content), progress) {
            (Err(conflict), Progress::Committed { replaced }) if written.has_changed => {
                Err(self.revert_commit(target, &content, &replaced, &commit, conflict))
            }
            (existing, _) => Ok((existing?.ok_or(refusal)?, false)),
        }
    }

    fn draft(
        &self,
        target: &Origin,
        base: &Snapshot,
        content: &Content,
        supplied: Option<&SuppliedFiles>,
    ) -> Result<(Draft, Progress)> {
        if let Some(commit) = self.existing(base, content)? {
            return Ok((Draft::default(), Progress::Tagged(commit)));
        }
        let head = base.head_id().ok_or_else(|| no_commit_yet(target))?;
        let committed = content.at(base, Some(head))?;
        if let Some(commit) = self.reservation(base)? {
            if content.at(base, Some(&commit))? != content.files {
                return Err(self.reserved_by_another(&commit));
            }
            // A second commit would undo whatever has been pushed since the first.
            if committed != content.files {
                return Ok((Draft::default(), Progress::Reserved(commit)));
            }
        }
        if let Some(SuppliedFiles { fork_point: Some(fork_point), .. }) = supplied {
            self.refuse_to_undo(content, fork_point, base, &committed)?;
        }
        let draft = Draft {
            edits: content.edits_from(&committed).and(content.edits_from(&content.to_commit(base)?)),
            message: commit_subject(&self.service, &self.version) + "\n",
            made_from: if supplied.is_none() { content.folders.clone() } else { Vec::new() },
            ..Draft::default()
        };
        Ok((draft, Progress::Committed { replaced: committed }))
    }

    /// Finds a recent commit by which a publisher has begun to make this version.
    fn reservation(&self, base: &Snapshot) -> Result<Option<String>> {
        let oldest = base.head.as_ref().and_then(|head| base.commit(head.ancestors.last()?));
        let line = commit_subject(&self.service, &self.version);
        let Some(commit) = base.commit_with_line(&line, &oldest.unwrap_or_default())? else { return Ok(None) };
        let Some(details) = base.describe(&commit)? else { return Ok(None) };
        let is_recent = Utc::now() - details.time < TimeDelta::minutes(RESERVATION_MINUTES);
        Ok(is_recent.then_some(commit))
    }

    fn reserved_by_another(&self, commit: &str) -> Problem {
        let Self { service, version, .. } = self;
        let message =
            format!("another publisher has reserved {service} {version} for other content, by commit {commit:.10}");
        Problem::new(message).hint(format!(
            "publish this as a new version; if that publisher's tag does not follow, {version} is free again \
             {RESERVATION_MINUTES} minutes after that commit"
        ))
    }

    /// Reverts the commit of a publisher whose version someone has tagged by hand meanwhile, and adds the outcome to
    /// `conflict`. A tag made by hand reserves nothing beforehand, and the branch is never forced.
    fn revert_commit(
        &self,
        target: &Origin,
        own: &Content,
        replaced: &Files,
        commit: &str,
        conflict: Problem,
    ) -> Problem {
        let reverted = target.write(&self.author, |base| {
            // Someone who has changed the service's files since has decided what the branch should hold.
            if own.at(base, base.head_id())? != own.files {
                return Ok((Draft::default(), ()));
            }
            let commit_subject = commit_subject(&self.service, &self.version);
            let message =
                format!("Revert \"{commit_subject}\"\n\nThe tag {} was made for other content first.\n", self.tag());
            Ok((Draft { edits: Edits::between(&own.files, replaced), message, ..Draft::default() }, ()))
        });
        let outcome = match reverted {
            Ok(written) if written.has_changed => format!("its commit {commit:.10} is reverted"),
            Ok(_) => format!("its commit {commit:.10} is not reverted, since a later one has changed the same service"),
            Err(problem) => format!("revert its commit {commit:.10} yourself, since this failed: {}", problem.message),
        };
        conflict.hint(format!("publish this as a new version; {outcome}"))
    }
}

fn no_commit_yet(target: &Origin) -> Problem {
    Problem::new(format!("{target} has no commit to build on")).hint("commit its .keptn folder first")
}
