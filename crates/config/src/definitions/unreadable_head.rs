//! Guesses which parameters a service would mark as secret, while its files at the head of the branch cannot be read.

use std::collections::BTreeSet;

use super::Component;
use super::parameters::Path;
use crate::folders::{service_folder, staged_folder};
use crate::{ServiceFile, View};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::Snapshot;

#[derive(Clone)]
pub struct UnreadableHead {
    service: String,
    location: Option<Box<Location>>,
    /// These are the service's files that may mark a parameter as secret. It is `None` if even their text is unknown.
    texts: Option<Vec<String>>,
    /// The pinned version decides whether its own parameters are secret, so that a typo at the head stops no rollback.
    defined_by_pinned_version: BTreeSet<Path>,
}

impl UnreadableHead {
    pub fn new(snapshot: &Snapshot, id: &ServiceId, pinned: Option<&Component>, problems: &[Problem]) -> Self {
        Self {
            service: id.service.clone(),
            location: problems.iter().find_map(|problem| problem.location.clone()),
            texts: texts_that_may_mark_secrets(snapshot, id).ok(),
            defined_by_pinned_version: pinned.map(|pinned| pinned.parameters.defined()).unwrap_or_default(),
        }
    }

    /// Fails if the service may mark as secret a parameter that would otherwise be written out in plain text.
    pub fn refuse_if_possibly_secret(&self, path: &Path) -> Result<()> {
        let mentions_parameter = |text: &String| path.first().is_some_and(|name| text.contains(name.as_str()));
        if self.defined_by_pinned_version.contains(path)
            || self.texts.as_ref().is_some_and(|texts| !texts.iter().any(mentions_parameter))
        {
            return Ok(());
        }
        let name = path.join(".");
        let service = &self.service;
        let problem = Problem::new(format!("{service} may mark `{name}` as secret, and its head cannot be read"));
        Err(Problem { location: self.location.clone(), ..problem.hint(format!("mend {service} first")) })
    }
}

fn texts_that_may_mark_secrets(snapshot: &Snapshot, id: &ServiceId) -> Result<Vec<String>> {
    let view = View::new(snapshot, None);
    let mut texts: Vec<String> = Vec::new();
    let elsewhere = match ServiceFile::read(snapshot, &id.service, None) {
        Ok(settings) => settings.source_folder()?,
        Err(_) => None,
    };
    for folder in [service_folder(&id.service), staged_folder(id)].into_iter().chain(elsewhere) {
        texts
            .extend(view.documents(&folder)?.iter().map(|file| String::from_utf8_lossy(&file.blob.bytes).into_owned()));
    }
    // Either half of `secret_configs` counts, since the mistake may be in that key.
    texts.retain(|text| text.contains("secret") || text.contains("_configs"));
    Ok(texts)
}
