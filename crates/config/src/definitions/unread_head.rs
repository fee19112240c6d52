//! Guesses which parameters a service would mark as secret, while its head cannot be read.

use std::collections::BTreeSet;

use super::Component;
use super::parameters::Path;
use crate::folders::{service_folder, staged_folder};
use crate::{ServiceFile, View};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::Snapshot;

#[derive(Clone)]
pub struct UnreadHead {
    service: String,
    location: Option<Box<Location>>,
    /// Its files that may hold marks. `None` if even their text is unknown.
    texts: Option<Vec<String>>,
    /// What the pinned version defines goes by that version's marks, so that a typo at the head stops no rollback.
    settled: BTreeSet<Path>,
}

impl UnreadHead {
    pub fn new(snapshot: &Snapshot, id: &ServiceId, pinned: Option<&Component>, problems: &[Problem]) -> Self {
        Self {
            service: id.service.clone(),
            location: problems.iter().find_map(|problem| problem.location.clone()),
            texts: marking_texts(snapshot, id).ok(),
            settled: pinned.map(|pinned| pinned.parameters.defined()).unwrap_or_default(),
        }
    }

    /// For a parameter that would otherwise be written out as plain.
    pub fn refuse_doubtful(&self, path: &Path) -> Result<()> {
        let names_it = |text: &String| path.first().is_some_and(|name| text.contains(name.as_str()));
        if self.settled.contains(path) || self.texts.as_ref().is_some_and(|texts| !texts.iter().any(names_it)) {
            return Ok(());
        }
        let (name, service) = (path.join("."), &self.service);
        let problem = Problem::new(format!("{service} may mark `{name}` as secret, and its head cannot be read"));
        Err(Problem { location: self.location.clone(), ..problem.hint(format!("mend {service} first")) })
    }
}

fn marking_texts(snapshot: &Snapshot, id: &ServiceId) -> Result<Vec<String>> {
    let (view, mut texts) = (View::new(snapshot, None), Vec::<String>::new());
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
