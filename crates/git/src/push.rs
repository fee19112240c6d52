//! Moves a remote's ref from the commit that it is known to have, and from no other.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use git2::{ErrorClass, ErrorCode, Oid, PushOptions, Repository};

use super::access::{self, Trust};
use super::block_on;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;
use towpath_io::process::Program;

const PUSH_DEADLINE: Duration = Duration::from_secs(120);

pub struct Update {
    pub name: String,
    /// `None` for a ref that must not exist yet.
    pub old: Option<Oid>,
    pub new: Oid,
}

/// `extras` go along where the server takes them.
pub fn push(repository: &Repository, url: &str, trust: &Trust, update: &Update, extras: &[Update]) -> Result<()> {
    let specs: Vec<String> =
        extras.iter().chain([update]).map(|update| format!("{}:{}", update.new, update.name)).collect();
    let send = |specs: &[String]| match url.strip_prefix("file://") {
        Some(_) => with_git(repository, url, specs),
        None => with_libgit2(repository, url, trust, specs, update),
    };
    let mut refusals = send(&specs)?;
    // A hook refuses a push as a whole.
    if !extras.is_empty() && refusals.len() == specs.len() {
        refusals.retain(|(name, _)| *name != update.name);
        refusals.extend(send(&specs[extras.len()..])?);
    }
    let shown = redact::url(url);
    if let Some((name, why)) = refusals.iter().find(|(name, _)| *name == update.name) {
        return Err(Problem::new(format!("{shown} refused {name}: {why}"))
            .hint("let these credentials push there, in the rules for protected branches and tags"));
    } else if let Some((name, why)) = refusals.first() {
        tracing::warn!(
            "{shown} refused {name} ({why}), so only a tag or branch keeps that commit; allow refs/towpath/*"
        );
    }
    Ok(())
}

/// Each ref that the server did not take, and why.
type Refusals = Vec<(String, String)>;

fn with_libgit2(
    repository: &Repository,
    url: &str,
    trust: &Trust,
    specs: &[String],
    update: &Update,
) -> Result<Refusals> {
    super::options::prepare_for(url)?;
    let refusals = RefCell::new(Refusals::new());
    let mut callbacks = access::callbacks(url, Instant::now() + PUSH_DEADLINE, trust);
    callbacks.push_negotiation(|planned| {
        let own = planned.iter().find(|planned| planned.dst_refname_bytes() == update.name.as_bytes());
        match own.is_none_or(|own| Some(own.src()).filter(|old| !old.is_zero()) == update.old) {
            true => Ok(()),
            false => Err(git2::Error::new(ErrorCode::NotFastForward, ErrorClass::Reference, "the ref has moved")),
        }
    });
    callbacks.push_update_reference(|name, refusal| {
        refusals.borrow_mut().extend(refusal.map(|why| (name.to_owned(), why.to_owned())));
        Ok(())
    });
    let mut options = PushOptions::new();
    options.remote_callbacks(callbacks).proxy_options(access::proxy());
    let pushed = repository.remote_anonymous(url)?.push(specs, Some(&mut options));
    pushed.map_err(|error| access::explain(access::Doing::Push, url, trust, &error))?;
    drop(options);
    Ok(refusals.into_inner())
}

/// libgit2 overwrites the refs of a repository on disk without comparing them, and runs none of its hooks.
fn with_git(repository: &Repository, url: &str, specs: &[String]) -> Result<Refusals> {
    let git = Program::new("git", PUSH_DEADLINE)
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
        .args(specs)
        .env("GIT_DIR", repository.path());
    let ended = block_on(git.run_to_any_end())??;
    let said: Vec<&str> =
        ended.errors.lines().filter_map(|line| line.strip_prefix("remote: ")).map(str::trim).take(3).collect();
    let refusal = |line: &str| {
        let (spec, why) = line.strip_prefix("!\t")?.split_once('\t')?;
        Some((spec.split_once(':')?.1.to_owned(), format!("{why} {}", said.join(" ")).trim().to_owned()))
    };
    let refusals: Refusals = String::from_utf8_lossy(&ended.output).lines().filter_map(refusal).collect();
    match ended.status.success() || !refusals.is_empty() {
        true => Ok(refusals),
        false => {
            Err(Problem::new(format!("cannot push to {url}: {}", ended.errors)).hint("check that you may write there"))
        }
    }
}
