//! Publishes a version: it gathers and validates the service's files, commits them, and tags the commit.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::content::Content;
use super::{Bundle, Image, Setting, modules};
use towpath_config::{self as config, Project, Version, check_service};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_engine::offline;
use towpath_git::{Author, Edits, Origin, Snapshot, Upstream};
use towpath_io::threads::blocking;
use towpath_kube::Scope;
use towpath_render::Renderer;

/// A line in a tag's message that tells a server to leave the version where it is.
pub const NO_DELIVERY: &str = "Towpath-Deliver: no";

#[derive(Clone)]
pub struct Publication {
    pub service: String,
    pub version: String,
    /// The files to publish. The default is the service's folder as the repository has it.
    pub bundle: Option<Bundle>,
    pub images: Vec<Image>,
    pub settings: Vec<Setting>,
    pub delivers: bool,
    pub author: Author,
    /// Whether a clone publishes to its remote, and is then brought up to date. A server keeps to the folder that it
    /// serves.
    pub follows_remote: bool,
    /// If the bundle comes from a clone of the config repository, this holds the clone's head and its nearest
    /// ancestors.
    pub lineage: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    pub service: String,
    pub version: String,
    pub tag: String,
    pub commit: String,
    /// False if the version was there already, with the same content.
    pub created: bool,
    /// False in a repository that has no remote.
    pub pushed: bool,
    pub warnings: Vec<Problem>,
}

/// The result of all the checks that run before anything is written.
struct Prepared {
    local: Snapshot,
    upstream: Option<Upstream>,
    /// The publisher's own files. Without them, the version is the branch's files with the edits, whatever the branch
    /// has by then.
    supplied: Option<SuppliedFiles>,
    /// The project with the new version at its head, for validation. It is `None` if the version exists.
    project: Option<Arc<Project>>,
    warnings: Vec<Problem>,
}

/// The files that a clone or a bundle supplies, with `--image` and `--set` applied.
pub(super) struct SuppliedFiles {
    pub content: Content,
    /// The newest commit that their clone shares with the branch.
    pub fork_point: Option<String>,
}

impl Publication {
    pub(super) fn tag(&self) -> String {
        format!("{}-{}", self.service, self.version)
    }

    pub async fn publish(self, origin: &Origin, renderer: &Renderer) -> Result<Published, Vec<Problem>> {
        self.check_names()?;
        let this = Arc::new(self);
        let publication = this.clone();
        let named = origin.clone();
        let (origin, mut prepared) = blocking(move || {
            let origin = named.as_checked_out();
            publication.prepare(&origin, named.has_revision()).map(|prepared| (origin, prepared))
        })
        .await??;
        if let Some(project) = prepared.project.take() {
            prepared.warnings.extend(this.validate(renderer, project).await?);
        }
        Ok(blocking(move || this.write_version(&origin, prepared)).await??)
    }

    fn check_names(&self) -> Result<()> {
        check_service(&self.service)?;
        let version = &self.version;
        let is_plain = version.starts_with(|c: char| c.is_ascii_alphanumeric())
            && version.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c));
        let is_valid = is_plain
            && version.len() <= 128
            && version != Version::HEAD
            && !version.contains("..")
            && !version.ends_with('.')
            && !version.ends_with(".lock");
        let hint = "use up to 128 letters, digits, `-`, `_`, `+` and single inner dots, and not `HEAD`";
        if !is_valid {
            return Err(Problem::new(format!("`{version:.200}` is not a valid version")).hint(hint));
        }
        Ok(())
    }

    fn prepare(&self, origin: &Origin, is_branch_named: bool) -> Result<Prepared, Vec<Problem>> {
        let local = origin.unchecked_snapshot()?;
        let upstream = if self.follows_remote { origin.upstream(&local)? } else { None };
        let base = match &upstream {
            Some(upstream) => upstream.refuse_side_branch(upstream.origin.snapshot(), is_branch_named)?,
            None => local.check_head().map(|()| local.clone())?,
        };
        base.check_tag(&self.tag())?;
        if upstream.is_some()
            && local.tagged_commit(&self.tag())?.is_some()
            && base.tagged_commit(&self.tag())?.is_none()
        {
            let problem = Problem::new(format!("this clone has a tag {} that it has not pushed", self.tag()));
            return Err(problem.hint("push it, or delete it with `git tag -d`").into());
        }
        let from_clone = upstream.is_some() && self.bundle.is_none();
        let lineage = if from_clone { local.lineage() } else { self.lineage.clone() };
        let given = match &self.bundle {
            Some(bundle) => Some(Content::of_bundle(bundle, &self.service, &base)?),
            None if from_clone => Some(Content::of_snapshot(&local, &self.service)?),
            None => None,
        };
        let supplied = match given {
            Some(given) => self.supplied_files(given, &lineage, &base)?,
            None => None,
        };
        let content = self.content(supplied.as_ref(), &base)?;
        let mut warnings = content.warnings.clone();
        warnings.extend(self.bundle.as_ref().and_then(Bundle::warning));
        let tagged = self.existing(&base, &content)?;
        let loaded = config::load(base.edited(&content.edits_from(&content.at(&base, None)?))?);
        if let Ok(project) = &loaded {
            let publisher = if from_clone { &local } else { &base };
            self.check_shared_modules(project, &content, publisher, &base, tagged.as_deref())?;
        }
        let project = match tagged {
            Some(_) => None,
            None => Some(Arc::new(loaded?)),
        };
        Ok(Prepared { local, upstream, supplied, project, warnings })
    }

    /// Fails if the version has, or would get, other Terraform modules than the publisher sees. `tagged` is the
    /// version's commit, if the version exists.
    fn check_shared_modules(
        &self,
        project: &Project,
        content: &Content,
        publisher: &Snapshot,
        base: &Snapshot,
        tagged: Option<&str>,
    ) -> Result<()> {
        let Some(commit) = tagged.or(base.head_id()) else { return Ok(()) };
        let folders = modules::shared_folders(project, &self.service, content);
        let changed = modules::changed_files(&folders, content, publisher, base, commit)?;
        if changed.is_empty() {
            return Ok(());
        }
        let paths: Vec<&str> = changed.iter().map(String::as_str).collect();
        if tagged.is_some() {
            return Err(self.exists_with_other_content(&paths));
        }
        let message = format!("{} uses modules that differ from the branch's, in {}", self.service, list(&paths, 3));
        Err(Problem::new(message).hint(
            "a version gets its modules from the branch, so commit and push them first; if this clone is behind, pull",
        ))
    }

    /// Applies the edits to the given files. Returns `None` if a clone has no changes of its own, so that the edits go
    /// onto the branch's newest files.
    fn supplied_files(&self, given: Content, lineage: &[String], base: &Snapshot) -> Result<Option<SuppliedFiles>> {
        let fork_point = base.fork_point(lineage);
        let is_clone = !lineage.is_empty();
        let is_untouched = fork_point
            .as_ref()
            .is_some_and(|fork_point| given.at(base, Some(fork_point)).is_ok_and(|files| files == given.files));
        let has_edits = !self.images.is_empty() || !self.settings.is_empty();
        let content = given.edited(self, base)?;
        if is_untouched && has_edits && !matches!(self.existing(base, &content), Ok(Some(_))) {
            return Ok(None);
        }
        if is_clone && fork_point.is_none() && self.existing(base, &content)?.is_none() {
            return Err(Problem::new(
                "this clone shares no commit with the branch, so nothing tells what it would undo there",
            )
            .hint("fetch more of its history; or name the repository by its URL, and the files with --from"));
        }
        Ok(Some(SuppliedFiles { content, fork_point }))
    }

    pub(super) fn content(&self, supplied: Option<&SuppliedFiles>, base: &Snapshot) -> Result<Content> {
        match supplied {
            Some(supplied) => Ok(supplied.content.clone()),
            None => Content::of_snapshot(base, &self.service)?.edited(self, base),
        }
    }

    /// Returns the version's commit if its tag exists. Fails if that commit has other content.
    pub(super) fn existing(&self, base: &Snapshot, content: &Content) -> Result<Option<String>> {
        let Some(commit) = base.tagged_commit(&self.tag())? else { return Ok(None) };
        let differences = content.edits_from(&self.with_version(content.at(base, Some(&commit))?));
        let paths: Vec<&str> = differences.iter().map(|(path, _)| path).collect();
        if paths.is_empty() {
            return Ok(Some(commit));
        }
        Err(self.exists_with_other_content(&paths))
    }

    fn exists_with_other_content(&self, paths: &[&str]) -> Problem {
        let message = format!("{} {} exists with other content, in {}", self.service, self.version, list(paths, 3));
        Problem::new(message).hint("a version never changes; publish this as a new one")
    }

    /// Renders the new version in every stage, and returns the warnings. Problems of pinned versions and of other
    /// services are ignored.
    async fn validate(&self, renderer: &Renderer, project: Arc<Project>) -> Result<Vec<Problem>, Vec<Problem>> {
        let tag = self.tag();
        if let Some(other) = project
            .services
            .iter()
            .find(|other| other.len() > self.service.len() && tag.starts_with(&format!("{other}-")))
        {
            return Err(Problem::new(format!("the tag {tag} would be a version of {other}"))
                .hint("choose another version")
                .into());
        }
        let (mut problems, renders) =
            offline::validate_head(renderer, project, &Scope { stage: None, service: Some(self.service.clone()) })
                .await?;
        problems.extend(self.images.iter().filter_map(|image| image.check(&renders)));
        if problems.iter().any(Problem::is_error) { Err(problems) } else { Ok(problems) }
    }

    fn write_version(&self, origin: &Origin, prepared: Prepared) -> Result<Published> {
        let Prepared { local, upstream, supplied, mut warnings, .. } = prepared;
        let target = upstream.as_ref().map_or(origin, |upstream| &upstream.origin);
        let (commit, created) = self.commit_and_tag(target, supplied.as_ref())?;
        if let Some(upstream) = &upstream {
            let mut published = Edits::default();
            if let Some(SuppliedFiles { content, .. }) = &supplied
                && let Some(head) = &local.head
                && self.bundle.is_none()
            {
                published = content
                    .edits_from(&content.at(&local, Some(&head.id))?)
                    .and(content.edits_from(&content.to_commit(&local)?));
            }
            if !upstream.catch_up(&local, &self.tag(), &published).unwrap_or(false) {
                let problem =
                    Problem::warning("this clone has commits or edits of its own, so it is not brought up to date");
                warnings.push(
                    problem.hint("only the service's files were pushed; `git pull --rebase --autostash` joins the two"),
                );
            }
        }
        Ok(Published {
            tag: self.tag(),
            service: self.service.clone(),
            version: self.version.clone(),
            commit,
            created,
            pushed: target.folder().is_none(),
            warnings,
        })
    }
}
