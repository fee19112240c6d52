//! Gathers the files of a version, and checks that they neither undo other people's changes nor reach outside the
//! service.

use super::{Bundle, Publication, values};
use towpath_config::{
    SOURCE_FOLDERS, ServiceFile, base_folder, first_problem, service_folder, unknown_service, yaml_stem,
};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_git::{CONFIG_FOLDER, Edits, Entry, Files, Snapshot, below};

#[derive(Clone)]
pub struct Content {
    /// The service's own folder, and the one that its `source.path` names.
    pub folders: Vec<String>,
    pub files: Files,
    /// The files before any flag changed them.
    given: Files,
    pub warnings: Vec<Problem>,
}

pub fn commit_subject(service: &str, version: &str) -> String {
    format!("Publish {service} {version}")
}

fn gather(folders: &[String], read: impl Fn(&str) -> Result<Files>) -> Result<Files> {
    let mut files = Files::new();
    for folder in folders {
        files.extend(below(folder, read(folder)?));
    }
    Ok(files)
}

pub fn source_path(snapshot: &Snapshot, service: &str) -> Result<Option<String>> {
    ServiceFile::read(snapshot, service, None).map_err(first_problem)?.source_folder()
}

impl Content {
    fn new(folders: Vec<String>, files: Files) -> Self {
        Self { folders, given: files.clone(), files, warnings: Vec::new() }
    }

    pub fn of_snapshot(snapshot: &Snapshot, service: &str) -> Result<Self> {
        // A path into .keptn would let one service's edits reach another's files.
        let source = source_path(snapshot, service)?
            .filter(|path| !path.is_empty() && path.split('/').next() != Some(CONFIG_FOLDER));
        let folders: Vec<String> = std::iter::once(service_folder(service)).chain(source).collect();
        let files = gather(&folders, |folder| snapshot.files_to_commit(folder))?;
        if files.is_empty() {
            let problem = unknown_service(snapshot, service);
            let hint = format!("{}; --from brings a new one", problem.hint.as_deref().unwrap_or_default());
            return Err(problem.hint(hint));
        }
        Ok(Self::new(folders, files))
    }

    /// Replaces the service's folder with the bundle. If the bundle has no `metadata.yaml`, the existing one stays.
    pub fn of_bundle(bundle: &Bundle, service: &str, base: &Snapshot) -> Result<Self> {
        let folder = service_folder(service);
        let before = base.leaves(None, &folder)?;
        let mut content = Self::new(vec![folder.clone()], below(&folder, bundle.files.clone()));
        let is_settings = |name: &str| yaml_stem(name) == Some("metadata");
        if !bundle.files.keys().any(|name| is_settings(name)) {
            let settings = before.clone().into_iter().filter(|(name, _)| is_settings(name));
            content.files.extend(below(&folder, settings.collect()));
        }

        let source = source_path(&base.edited(&content.edits_from(&below(&folder, before.clone())))?, service)?;
        if source.is_some() && source != source_path(base, service).unwrap_or_default() {
            return Err(Problem::new("it sets `source.path`, which would reach files that are not the service's")
                .hint("commit that setting in Git first"));
        }

        let is_kept = |name: &str| content.files.contains_key(&format!("{folder}/{name}"));
        let is_source = |name: &str| SOURCE_FOLDERS.contains(&name.split('/').next().unwrap_or(""));
        let lost: Vec<&String> = before.keys().filter(|name| !is_kept(name) && !is_source(name)).collect();
        if !lost.is_empty() {
            let warning = Problem::warning(format!("this version lacks what the service had: {}", list(&lost, 5)));
            content.warnings.push(warning.hint("add that to what --from names, if it is to stay"));
        }
        Ok(content)
    }

    /// Writes the publication's images, values and version into the files.
    pub fn edited(mut self, publication: &Publication, base: &Snapshot) -> Result<Self> {
        let own = service_folder(&publication.service);
        let base_values_folder = base_folder();
        let shared = below(&base_values_folder, base.leaves(None, &base_values_folder).unwrap_or_default());
        for image in &publication.images {
            image.apply(&mut self.files, &own)?;
        }
        for setting in &publication.settings {
            self.warnings.extend(setting.apply(&mut self.files, &own, &shared, &base_values_folder)?);
        }
        publication.write_version_into(&mut self.files)?;
        Ok(self)
    }

    /// Returns what the version's folders hold at `commit`, or else at the snapshot's head.
    pub fn at(&self, snapshot: &Snapshot, commit: Option<&str>) -> Result<Files> {
        gather(&self.folders, |folder| snapshot.leaves(commit, folder))
    }

    pub fn to_commit(&self, snapshot: &Snapshot) -> Result<Files> {
        gather(&self.folders, |folder| snapshot.files_to_commit(folder))
    }

    pub fn edits_from(&self, before: &Files) -> Edits {
        Edits::between(before, &self.files)
    }
}

impl Publication {
    fn write_version_into(&self, files: &mut Files) -> Result<()> {
        let (path, mut editor) = values::open(files, &service_folder(&self.service), "metadata")?;
        editor.set(&["version".into()], &self.version.clone().into())?;
        files.insert(path, Entry::file(editor.bytes()));
        Ok(())
    }

    /// Writes this version into the files' `metadata.yaml`, so that files from a tag made by hand, which lacks it,
    /// compare equal.
    pub(super) fn with_version(&self, mut files: Files) -> Files {
        let _ = self.write_version_into(&mut files);
        files
    }

    /// A clone that is behind must not take back what others have pushed since `fork_point`. It may replace a file that it
    /// has changed itself, if the branch holds exactly the version that was published last.
    pub(super) fn refuse_to_undo(
        &self,
        content: &Content,
        fork_point: &str,
        base: &Snapshot,
        theirs: &Files,
    ) -> Result<()> {
        let newest = ServiceFile::read(base, &self.service, None).ok().and_then(|settings| settings.version);
        // The last version is found by its commit, since its publisher may not have pushed the tag yet.
        let published =
            base.commit_with_line(&commit_subject(&self.service, &newest.unwrap_or_default()), fork_point)?;
        let is_published =
            published.is_some_and(|commit| content.at(base, Some(&commit)).is_ok_and(|files| files == *theirs));
        let shared = self.with_version(content.at(base, Some(fork_point))?);
        let given = self.with_version(content.given.clone());
        let changed = Edits::between(&shared, &self.with_version(theirs.clone()));
        let undone = changed.iter().filter(|(path, theirs)| {
            content.files.get(*path) != *theirs && (given.get(*path) == shared.get(*path) || !is_published)
        });
        let undone: Vec<&str> = undone.map(|(path, _)| path).collect();
        if undone.is_empty() {
            return Ok(());
        }
        let message = format!("the remote branch has changes that this clone lacks, in {}", list(&undone, 3));
        Err(Problem::new(message).hint("run `git pull --rebase --autostash`, and publish again"))
    }
}
