//! Moves a remote's ref from the commit that it is known to have, and from no other.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use git2::{ErrorClass, ErrorCode, Oid, PushOptions, Repository};

use super::access::{self, CredentialPolicy};
use super::block_on;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;
use towpath_io::process::Program;

const PUSH_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Update {
    pub name: String,
    /// The old commit is `None` for a ref that must not exist yet.
    pub old: Option<Oid>,
    pub new: Oid,
}

/// Pushes `update`. The `extras` are pushed with it, but only a warning is logged if the server refuses them.
pub fn push(
    repository: &Repository,
    url: &str,
    credentials: &CredentialPolicy,
    update: &Update,
    extras: &[Update],
) -> Result<()> {
    let refspecs: Vec<String> =
        extras.iter().chain([update]).map(|update| format!("{}:{}", update.new, update.name)).collect();
    let send = |refspecs: &[String]| match url.strip_prefix("file://") {
        Some(_) => with_git(repository, url, refspecs),
        None => with_libgit2(repository, url, credentials, refspecs, update),
    };
    let mut refusals = send(&refspecs)?;
    // A hook refuses a push as a whole, so try again without the extras.
    if !extras.is_empty() && refusals.len() == refspecs.len() {
        refusals.retain(|(name, _)| *name != update.name);
        refusals.extend(send(&refspecs[extras.len()..])?);
    }
    let shown = redact::url(url);
    if let Some((name, reason)) = refusals.iter().find(|(name, _)| *name == update.name) {
        return Err(Problem::new(format!("{shown} refused {name}: {reason}"))
            .hint("let these credentials push there, in the rules for protected branches and tags"));
    } else if let Some((name, reason)) = refusals.first() {
        tracing::warn!(
            "{shown} refused {name} ({reason}), so only a tag or branch keeps that commit; allow refs/towpath/*"
        );
    }
    Ok(())
}

/// Lists each ref that the server refused, with the reason.
type Refusals = Vec<(String, String)>;

fn with_libgit2(
    repository: &Repository,
    url: &str,
    credentials: &CredentialPolicy,
    refspecs: &[String],
    update: &Update,
) -> Result<Refusals> {
    super::options::prepare_for(url)?;
    let refusals = RefCell::new(Refusals::new());
    let mut callbacks = access::callbacks(url, Instant::now() + PUSH_TIMEOUT, credentials);
    callbacks.push_negotiation(|planned| {
        let own = planned.iter().find(|planned| planned.dst_refname_bytes() == update.name.as_bytes());
        if let Some(own) = own {
            let remote_commit = Some(own.src()).filter(|id| !id.is_zero());
            if remote_commit != update.old {
                return Err(git2::Error::new(ErrorCode::NotFastForward, ErrorClass::Reference, "the ref has moved"));
            }
        }
        Ok(())
    });
    callbacks.push_update_reference(|name, refusal| {
        if let Some(reason) = refusal {
            refusals.borrow_mut().push((name.to_owned(), reason.to_owned()));
        }
        Ok(())
    });
    let mut options = PushOptions::new();
    options.remote_callbacks(callbacks).proxy_options(access::proxy());
    let pushed = repository.remote_anonymous(url)?.push(refspecs, Some(&mut options));
    pushed.map_err(|error| access::explain(access::RemoteOperation::Push, url, credentials, &error))?;
    drop(options);
    Ok(refusals.into_inner())
}

/// Pushes with the `git` program. In a repository on disk, libgit2 overwrites refs without comparing them, and runs no
/// hooks.
fn with_git(repository: &Repository, url: &str, refspecs: &[String]) -> Result<Refusals> {
    let git = Program::new("git", PUSH_TIMEOUT)
        .args([
            "-c",
            "push.gpgSign=false",
            "-c",
            "push.followTags=false",
            "push",
            "--porcelain",
            "--no-verify",
            "--",
            url,
        ])
        .args(refspecs)
        .env("GIT_DIR", repository.path());
    let ended = block_on(git.run_allowing_failure())??;
    let remote_messages: Vec<&str> =
        ended.errors.lines().filter_map(|line| line.strip_prefix("remote: ")).map(str::trim).take(3).collect();
    let refusal = |line: &str| {
        let (spec, reason) = line.strip_prefix("!\t")?.split_once('\t')?;
        Some((spec.split_once(':')?.1.to_owned(), format!("{reason} {}", remote_messages.join(" ")).trim().to_owned()))
    };
    let refusals: Refusals = String::from_utf8_lossy(&ended.output).lines().filter_map(refusal).collect();
    if !ended.status.success() && refusals.is_empty() {
        return Err(
            Problem::new(format!("cannot push to {url}: {}", ended.errors)).hint("check that you may write there")
        );
    }
    Ok(refusals)
}
