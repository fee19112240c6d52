//! Loads one commit after another, and rebuilds only the placements that read something which changed.

use std::collections::HashMap;

use super::folders::{base_folder, service_folder, stage_file, stage_folder, staged_folder};
use super::placement::{self, Placement};
use super::view::child;
use super::{Project, Source, Stage, View, load};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_git::{ReadRecorder, ReadSet, Snapshot};

type PlacementCache = HashMap<ServiceId, (Placement, ReadSet)>;

#[derive(Default)]
pub struct Reloader {
    /// These are the project's name and the snapshot for which `cache` is valid.
    last: Option<(String, Snapshot)>,
    cache: PlacementCache,
}

impl Reloader {
    /// Gives the same result as the function `load`.
    pub fn load(&mut self, snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
        let Self { last, cache: mut earlier } = std::mem::take(self);
        let mut cache = PlacementCache::with_capacity(earlier.len());
        let mut recorder = snapshot.tracer();
        let project = load::load_with(snapshot, |snapshot, stage, service| {
            let id = ServiceId::new(&stage.name, service);
            let before = last.as_ref().filter(|(name, _)| *name == stage.project && stage.problems.is_empty());
            let is_still_valid = |(placement, read_set): &(Placement, ReadSet)| {
                before.is_some_and(|(_, before)| has_same_tag(placement, before, snapshot))
                    && read_set.holds_in(snapshot)
            };
            let (placement, read_set) =
                earlier.remove(&id).filter(is_still_valid).or_else(|| place(&mut recorder, stage, &id))?;
            if is_cacheable(&placement) {
                cache.insert(id, (placement.clone(), read_set));
            }
            Some(placement)
        })?;
        *self = Self { last: Some((project.name.clone(), project.snapshot.clone())), cache };
        load::without_errors(project)
    }
}

fn place(recorder: &mut ReadRecorder, stage: &Stage, id: &ServiceId) -> Option<(Placement, ReadSet)> {
    // The stage's settings were read before the recording starts, so their files are looked up again here.
    // Recording a whole folder saves recording the many lookups within it.
    let read_first = [
        stage_file(&stage.name),
        child(&stage_folder(&stage.name), "stage.yml"),
        base_folder(),
        staged_folder(id),
        service_folder(&id.service),
    ];
    let (placement, read_set) = recorder.trace(|snapshot| {
        let view = View::new(snapshot, None);
        for path in &read_first {
            // Only the record of the lookup matters here. Making the placement reports any problem.
            let _ = view.resolve(path);
        }
        placement::pinned(snapshot, stage, &id.service)
    });
    Some((placement?, read_set))
}

/// Returns whether the placement depends only on the files that it read. Definitions and targets also depend on other
/// services, and a problem's hint depends on everything that is known.
fn is_cacheable(placement: &Placement) -> bool {
    placement.warnings.is_empty()
        && placement.inputs.as_ref().is_ok_and(|inputs| {
            inputs.candidate.is_none() && !matches!(inputs.source, Source::Definitions(_) | Source::Targets(_))
        })
}

fn has_same_tag(placement: &Placement, before: &Snapshot, now: &Snapshot) -> bool {
    placement.version.commit.is_none()
        || now.shares_tag(before, &format!("{}-{}", placement.id.service, placement.version.name))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::*;
    use towpath_git::Origin;

    const SHIPYARD: &str =
        "apiVersion: spec.keptn.sh/0.2.3\nkind: Shipyard\nmetadata: {name: shop}\nspec: {stages: [{name: dev}]}\n";

    fn object(name: &str) -> String {
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}}}")
    }

    #[test]
    fn each_edit_gives_what_a_fresh_load_does_and_only_its_readers_are_placed_anew() {
        let folder = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let snapshot = || Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
        write(".keptn/shipyard.yaml", SHIPYARD);
        write(".keptn/services/own/manifests/it.yaml", &object("own"));
        write(".keptn/services/far/metadata.yaml", "source: {path: deploy}");
        write("deploy/it.yaml", &object("far"));
        write("elsewhere.yaml", &object("linked"));
        write(".keptn/services/linked/metadata.yaml", "");
        fs::create_dir(folder.path().join(".keptn/services/linked/manifests")).unwrap();
        let link = folder.path().join(".keptn/services/linked/manifests/it.yaml");
        std::os::unix::fs::symlink("../../../../elsewhere.yaml", link).unwrap();
        let all = ["far", "linked", "own"];
        for name in all {
            write(&format!(".keptn/stages/dev/{name}/metadata.yaml"), "version: HEAD");
        }

        let mut reloader = Reloader::default();
        let mut before = reloader.load(snapshot()).unwrap();
        let edits: [(&str, &str, &[&str]); 9] = [
            ("README.md", "Hello", &[]),
            (".keptn/services/own/manifests/more.yaml", &object("more"), &["own"]),
            ("deploy/it.yaml", &object("farther"), &["far"]),
            ("elsewhere.yaml", &object("other"), &["linked"]),
            (".keptn/stages/dev/own/metadata.yaml", "{version: HEAD, dependsOn: [far]}", &["own"]),
            (".keptn/stages/dev/patches/all.yaml", &object("own"), &all),
            (".keptn/project.yaml", "name: store", &all),
            (".keptn/stages/dev/stage.yaml", "namespace: other", &all),
            (".keptn/stages/dev/stage.yaml", "namespaec: other", &all),
        ];
        for (path, text, readers) in edits {
            write(path, text);
            let now = reloader.load(snapshot()).unwrap();
            assert!(now.is_same_as(&load::load(snapshot()).unwrap()), "{path}");
            let is_new = |name: &&str| {
                let inputs = |project: &Project| project.placements[&ServiceId::new("dev", name)].inputs.clone().ok();
                match (inputs(&before), inputs(&now)) {
                    (Some(before), Some(now)) => !Arc::ptr_eq(&before, &now),
                    _ => true,
                }
            };
            assert_eq!(all.into_iter().filter(is_new).collect::<Vec<_>>(), readers, "{path}");
            before = now;
        }
    }
}
