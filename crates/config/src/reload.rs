//! Loads one commit after another, and places anew only the services that read something which changed.

use std::collections::HashMap;

use super::folders::{base_folder, service_folder, stage_file, stage_folder, staged_folder};
use super::placement::{self, Placement};
use super::view::child;
use super::{Project, Source, Stage, View, load};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_git::{ReadRecorder, ReadSet, Snapshot};

type Placed = HashMap<ServiceId, (Placement, ReadSet)>;

#[derive(Default)]
pub struct Reloader {
    /// The project's name and the snapshot that `placed` is true of.
    last: Option<(String, Snapshot)>,
    placed: Placed,
}

impl Reloader {
    /// Gives what `load` would.
    pub fn load(&mut self, snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
        let Self { last, placed: mut earlier } = std::mem::take(self);
        let (mut placed, mut tracer) = (Placed::with_capacity(earlier.len()), snapshot.tracer());
        let project = load::load_with(snapshot, |snapshot, stage, service| {
            let id = ServiceId::new(&stage.name, service);
            let before = last.as_ref().filter(|(name, _)| *name == stage.project && stage.problems.is_empty());
            let still_holds = |(placement, trail): &(Placement, ReadSet)| {
                before.is_some_and(|(_, before)| has_same_tag(placement, before, snapshot)) && trail.holds_in(snapshot)
            };
            let (placement, trail) =
                earlier.remove(&id).filter(still_holds).or_else(|| place(&mut tracer, stage, &id))?;
            if follows_from_its_trail(&placement) {
                placed.insert(id, (placement.clone(), trail));
            }
            Some(placement)
        })?;
        *self = Self { last: Some((project.name.clone(), project.snapshot.clone())), placed };
        load::without_errors(project)
    }
}

fn place(tracer: &mut ReadRecorder, stage: &Stage, id: &ServiceId) -> Option<(Placement, ReadSet)> {
    let (stage_yml, staged) = (child(&stage_folder(&stage.name), "stage.yml"), staged_folder(id));
    // The stage was made of its file. Each folder saves noting the many lookups within it.
    let read_first = [stage_file(&stage.name), stage_yml, base_folder(), staged, service_folder(&id.service)];
    let (placement, trail) = tracer.trace(|snapshot| {
        let view = View::new(snapshot, None);
        read_first.iter().for_each(|path| _ = view.resolve(path));
        placement::pinned(snapshot, stage, &id.service)
    });
    Some((placement?, trail))
}

/// Definitions and targets also depend on their neighbours, and a problem's hint on all that is known.
fn follows_from_its_trail(placement: &Placement) -> bool {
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
        all.iter().for_each(|name| write(&format!(".keptn/stages/dev/{name}/metadata.yaml"), "version: HEAD"));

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
                !inputs(&before).zip(inputs(&now)).is_some_and(|(before, now)| Arc::ptr_eq(&before, &now))
            };
            assert_eq!(all.into_iter().filter(is_new).collect::<Vec<_>>(), readers, "{path}");
            before = now;
        }
    }
}
