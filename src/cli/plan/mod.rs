//! The `plan` command, which shows what a sync or a merge would change.

mod text;

use std::sync::Arc;

use clap::Args;
use serde_json::json;

pub use text::{mark, print_holds};

use super::args::{Global, Repository, ScopeFlags};
use super::forge::{ForgeFlags, pull_request_of_job};
use super::runner::Runner;
use super::{Exit, Outcome, environment, output};
use towpath_config as config;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_delivery::review::{Proposal, Review, Reviewer, Thread, Trust, markdown};
use towpath_engine as engine;
use towpath_forge::{Forge, MAX_FORGE_TEXT_BYTES, Pull};
use towpath_git::Origin;
use towpath_io::threads::blocking;

/// Show what a sync would change, or what merging a branch would, and change nothing
#[derive(Args)]
#[command(
    after_help = "Examples:\n  towpath plan --stage production --exit-code\n  towpath plan --base main --offline -o markdown"
)]
pub struct Plan {
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    filter: ScopeFlags,
    /// Show what merging into this branch would change
    #[arg(long, value_name = "BRANCH")]
    base: Option<String>,
    /// Ask no cluster; without --base, everything is then new
    #[arg(long)]
    offline: bool,
    /// Post it as the pull request's comment; --base is then its base by default
    #[arg(long)]
    comment: bool,
    /// The pull request to comment on [default: the one that this CI job is for]
    #[arg(long, value_name = "NUMBER", requires = "comment")]
    pull_request: Option<u64>,
    /// Exit with 3 if there are changes
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    forge: ForgeFlags,
    #[command(flatten)]
    runner: Runner,
}

impl Plan {
    pub async fn run(self, global: &Global) -> Outcome {
        let origin = self.repository.origin();
        if self.comment {
            return self.comment(global, origin).await;
        }
        let review = if let Some(base) = &self.base {
            let proposal = self.proposal(origin, base.clone(), None).await?;
            self.review(global, &proposal, Trust::Allowed).await?
        } else if self.offline {
            let project = self.repository.load(&self.filter).await?;
            self.review(global, &Proposal::from_nothing(project), Trust::Allowed).await?
        } else {
            let (context, project) =
                global.prepare(&self.repository, &self.filter, &self.runner, Arc::new(|_| ())).await?;
            for warning in &project.warnings {
                output::problem(warning);
            }
            Review::of_plan(&project, engine::plan(context, project.clone(), self.filter.scope()).await?)
        };
        Ok(self.print(global, &review))
    }

    async fn proposal(&self, origin: Origin, name: String, pull: Option<Pull>) -> Result<Proposal> {
        blocking(move || {
            let head = origin.snapshot()?;
            let base = origin.at(&name).snapshot()?;
            let lacks = |pull: &Pull| {
                head.head.as_ref().is_none_or(|own| head.descent(&own.id, &pull.head).is_known_not_to_descend())
            };
            if let Some(pull) = pull.filter(lacks) {
                let problem = Problem::new(format!("this checkout lacks {:.10}, the head of {}", pull.head, pull.url));
                return Err(problem.hint("check that commit out, or leave the comment to its own job"));
            }
            Proposal::new(&name, &base, config::load(base.clone()).ok().map(Arc::new), &head)
        })
        .await?
    }

    async fn review(&self, global: &Global, proposal: &Proposal, trust: Trust) -> Result<Review, Vec<Problem>> {
        let scope = self.filter.scope();
        let mut context = None;
        if let Ok(sides) = &proposal.sides {
            self.filter.accept(sides.merged.clone())?;
            engine::check_scope(&sides.merged, &[], &scope)
                .or_else(|problem| engine::check_scope(&sides.base, &[], &scope).or(Err(problem)))?;
            if !self.offline && trust != Trust::Fork {
                let away = |problem: Problem| Problem {
                    hint: problem.hint.map(|hint| format!("{hint}; or pass --offline")),
                    ..problem
                };
                context = Some(global.context(global.home().await.map_err(away)?, &self.runner, Arc::new(|_| ())));
            }
        }
        let renderer =
            context.as_ref().map_or_else(|| Arc::new(environment::renderer()), |context| context.renderer.clone());
        Ok(Reviewer { renderer, context, scope, trust, checks_all_drift: true }.review(proposal).await)
    }

    async fn pull_request(&self, origin: &Origin) -> Result<(Arc<Forge>, Pull)> {
        let clone = origin.clone();
        let remote = blocking(move || {
            let of_clone = || Some(clone.upstream(&clone.snapshot().ok()?).ok()??.origin.url()?.to_owned());
            clone.url().map(str::to_owned).or_else(of_clone)
        });
        let no_forge =
            || Problem::new("this is no CI job of a forge that Towpath knows").hint("pass --forge and --pull-request");
        let forge = self.forge.clone().with_ci_defaults().settings(remote.await?.as_deref())?.ok_or_else(no_forge)?;
        let forge = Forge::connect(forge).await?;
        let no_number = || Problem::new("this is no CI job for a pull request").hint("pass --pull-request NUMBER");
        let number = self.pull_request.or(pull_request_of_job().await).ok_or_else(no_number)?;
        let unknown =
            || Problem::new(format!("the repository has no pull request {number}")).hint("check --pull-request");
        let pull = forge.pull(number).await?.ok_or_else(unknown)?;
        Ok((forge, pull))
    }

    async fn comment(&self, global: &Global, origin: Origin) -> Outcome {
        let (forge, pull) = self.pull_request(&origin).await?;
        let origin = if origin.url().is_some() && !origin.has_revision() {
            origin.at(&forge.head_ref(pull.number))
        } else {
            origin
        };
        let base = self.base.clone().unwrap_or(pull.base_branch.clone());
        let proposal = self.proposal(origin.borrowing(forge.lender()), base, Some(pull.clone())).await?;
        // A person allows one commit, and the job may have checked out another.
        let head = proposal.head.clone().unwrap_or_default();
        let mut thread = Thread::new(pull.number, &format!("job {} {}", proposal.project, self.filter.scope().key()));
        let trust = thread.trust_in(&forge, &Pull { head, ..pull.clone() }).await?;
        let review = Review { may_self_allow: forge.may_self_allow, ..self.review(global, &proposal, trust).await? };
        let exit = self.print(global, &review);
        thread.post(&forge, "", Some(&Thread::plan_text(&review))).await?;
        output::stderr_line(output::paint(output::PLAIN, format!("The comment on {} has this plan.", pull.url)));
        Ok(exit)
    }

    fn print(&self, global: &Global, review: &Review) -> Exit {
        if global.is_json() {
            let mut fields = json!(review);
            fields["hasChanges"] = review.has_changes().into();
            fields["summary"] = json!(review.totals());
            output::json(&fields);
        } else if global.is_markdown() {
            output::raw(&markdown::render(review, MAX_FORGE_TEXT_BYTES));
        } else {
            text::print_changes(review);
        }
        if let Some(base) = &review.base
            && !review.conflicts.is_empty()
        {
            let problem = Problem::new(format!("it conflicts with {} in {}", base.name, list(&review.conflicts, 8)));
            output::problem(&problem.hint(format!("merge {} into it, or rebase it", base.name)));
        }
        for problem in &review.problems {
            output::problem(problem);
        }
        output::problems_by_service(
            review.services.iter().flat_map(|service| service.problems.iter().map(|problem| (service.id(), problem))),
        );
        if !global.is_json() && !global.is_markdown() {
            text::print_totals(review);
        }
        if !review.has_failed() && review.has_changes() && self.exit_code {
            Exit::Changes
        } else {
            Exit::failure_if(review.has_failed())
        }
    }
}
