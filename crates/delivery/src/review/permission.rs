//! Decides whether the `/towpath allow` comments on a pull request allow its head commit.
//!
//! Allowing takes a second person. The commenter must have write access, must not have opened the pull request, and
//! must not be the author or committer of any of its commits that nobody else has allowed yet.

use std::collections::{HashMap, HashSet};

use towpath_core::problem::Result;
use towpath_forge::{Comment, Forge, Pull, User};

const ALLOW_COMMAND: &str = "towpath allow";
/// Checking a user's access costs a request, and anyone can comment.
const MAX_USERS_CHECKED: usize = 20;

/// The ids of a pull request's commits, each with the ids of its parents.
type CommitGraph = HashMap<String, Vec<String>>;

/// A comment in which a user allows a commit.
struct Permission<'a> {
    user: &'a User,
    commit: &'a str,
}

impl<'a> Permission<'a> {
    /// An edited comment does not count, since anyone with write access can edit other people's comments.
    fn parse(comment: &'a Comment) -> Option<Self> {
        if comment.is_edited {
            return None;
        }
        let command = comment.body.lines().next()?.trim().trim_matches('`').trim_start_matches('/');
        let words: Vec<&str> = command.split_whitespace().collect();
        let (commit, verb) = words.split_last()?;
        if verb.join(" ") != ALLOW_COMMAND {
            return None;
        }
        Some(Self { user: &comment.author, commit })
    }
}

pub fn how_to_allow(commit: &str, may_self_allow: bool) -> String {
    let mut text = format!(
        "Someone with write access who has read this commit can allow it, by a new comment that says `/{ALLOW_COMMAND} {commit}`."
    );
    if !may_self_allow {
        text += " The person who opened this pull request cannot allow it. Nor can the author or committer of any of \
                 its commits since the last allowed one. An edited comment does not count.";
    }
    text
}

/// A comment must name the whole commit id, since another commit with the same short id is easily made.
/// `comments` are oldest first.
pub async fn is_head_allowed(forge: &Forge, pull: &Pull, comments: &[Comment]) -> Result<bool> {
    let mut permissions: Vec<Permission> = comments.iter().filter_map(Permission::parse).collect();
    if !forge.may_self_allow {
        permissions.retain(|permission| permission.user.id != pull.author.id);
    }
    let (for_head, mut for_earlier): (Vec<_>, Vec<_>) =
        permissions.into_iter().partition(|permission| permission.commit == pull.head);
    let writers = writers_among(forge, &for_head).await?;
    if writers.is_empty() {
        return Ok(false);
    }
    if forge.may_self_allow {
        return Ok(true);
    }

    let commits = forge.commits(pull.number).await?;
    let mut unreviewed: CommitGraph = commits.into_iter().map(|commit| (commit.id, commit.parents)).collect();
    if !unreviewed.contains_key(&pull.head) {
        // The list is cut short or is of another push, so it may lack a commit by the commenter.
        tracing::warn!(
            pull_request = pull.number,
            "the forge does not list commit {:.10}, so it is not allowed",
            pull.head
        );
        return Ok(false);
    }
    for_earlier.retain(|permission| unreviewed.contains_key(permission.commit));
    remove_allowed_commits(forge, &for_earlier, &mut unreviewed).await?;

    let unreviewed: Vec<String> = unreviewed.into_keys().collect();
    for user in writers {
        if !has_made_any(forge, user, &unreviewed).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes the commits that earlier comments have validly allowed, so that their authors may allow a later fix.
async fn remove_allowed_commits(
    forge: &Forge,
    permissions: &[Permission<'_>],
    unreviewed: &mut CommitGraph,
) -> Result<()> {
    let writers = writers_among(forge, permissions).await?;
    for permission in permissions {
        let covered = with_ancestors(unreviewed, permission.commit);
        if writers.contains(&permission.user) && !has_made_any(forge, permission.user, &covered).await? {
            unreviewed.retain(|commit, _| !covered.contains(commit));
        }
    }
    Ok(())
}

/// Returns those of the most recent commenters who have write access.
async fn writers_among<'a>(forge: &Forge, permissions: &[Permission<'a>]) -> Result<Vec<&'a User>> {
    let mut checked = HashSet::new();
    let mut writers = Vec::new();
    for permission in permissions.iter().rev() {
        if checked.len() == MAX_USERS_CHECKED {
            break;
        }
        if checked.insert(permission.user) && forge.may_write(permission.user).await? {
            writers.push(permission.user);
        }
    }
    Ok(writers)
}

async fn has_made_any(forge: &Forge, user: &User, commits: &[String]) -> Result<bool> {
    for commit in commits {
        if forge.has_made(user, commit).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns `commit` and its ancestors, as far as they are in `graph`.
fn with_ancestors(graph: &CommitGraph, commit: &str) -> Vec<String> {
    let mut found = HashSet::new();
    let mut pending = vec![commit];
    while let Some(commit) = pending.pop() {
        if let Some(parents) = graph.get(commit)
            && found.insert(commit.to_owned())
        {
            pending.extend(parents.iter().map(String::as_str));
        }
    }
    found.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permission_covers_both_sides_of_a_merge_and_nothing_later() {
        let commits = [("a", vec!["base"]), ("b", vec!["base"]), ("merge", vec!["a", "b"]), ("later", vec!["merge"])];
        let mut graph = CommitGraph::new();
        for (id, parents) in commits {
            graph.insert(id.to_owned(), parents.into_iter().map(str::to_owned).collect());
        }
        let mut covered = with_ancestors(&graph, "merge");
        covered.sort();
        assert_eq!(covered, ["a", "b", "merge"]);
    }
}
