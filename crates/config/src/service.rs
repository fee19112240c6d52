//! A service's own folder and settings, at the head or at one of its versions.

use super::ServiceFile;
use super::folders::{service_folder, services_folder};
use super::settings_file::Settings;
use super::view::{View, join};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_git::Snapshot;

impl<'a> View<'a> {
    /// Returns a view of the head, with the service's folder as `commit` has it.
    pub fn of_service(snapshot: &'a Snapshot, service: &str, commit: Option<&'a str>) -> Self {
        let mut view = Self::new(snapshot, commit);
        view.take_from_commit(&service_folder(service));
        view
    }

    pub fn service_settings(&self, service: &str) -> Result<Settings<ServiceFile>, Vec<Problem>> {
        self.settings(&service_folder(service), "metadata")
    }
}

impl ServiceFile {
    /// Reads a service's settings at `commit`, or else at the head.
    pub fn read(snapshot: &Snapshot, service: &str, commit: Option<&str>) -> Result<Self, Vec<Problem>> {
        Ok(View::of_service(snapshot, service, commit).service_settings(service)?.value)
    }

    /// Returns the `source.path` setting as a path from the repository's root.
    pub fn source_folder(&self) -> Result<Option<String>> {
        self.source.as_ref().map(|source| join("", &source.path)).transpose()
    }
}

/// Describes a service that has no folder at the head.
pub fn unknown_service(snapshot: &Snapshot, service: &str) -> Problem {
    let known = View::new(snapshot, None).subfolders(&services_folder()).unwrap_or_default();
    let hint = suggest(service, known.iter().map(String::as_str), "services");
    Problem::new(format!("unknown service `{service}`: there is no {}", service_folder(service))).hint(hint)
}
