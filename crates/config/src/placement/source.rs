//! Finds a service's one source, and tells its kind.

use crate::definitions::holds_definitions;
use crate::folders::{SOURCE_FOLDERS, service_folder};
use crate::settings::HelmSettings;
use crate::settings_file::Settings;
use crate::view::{View, child, join};
use crate::{ServiceFile, chart, kustomization};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;

/// Two kinds of source are settings and not folders. Errors call them by these names.
const SOURCE_PATH: &str = "source.path";
const REMOTE_CHART: &str = "helm.repository";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Manifests,
    Kustomize,
    Helm,
    RemoteChart,
    Definitions,
    Terraform,
    Targets,
}

/// Returns the kind and the folder of the service's source. If that is a `source.path`, `view` takes that folder from
/// the version's commit from then on.
pub fn find(view: &mut View, service: &str, settings: &Settings<ServiceFile>) -> Result<(Kind, String)> {
    let folder = service_folder(service);
    let mut sources: Vec<String> = view.subfolders(&folder)?;
    sources.retain(|name| SOURCE_FOLDERS.contains(&name.as_str()));
    if sources == ["helm", "targets"] {
        // The chart is then the one that the targets install.
        sources.remove(0);
    }
    let HelmSettings { repository, chart, version, .. } = &settings.value.helm;
    if settings.value.source.is_some() {
        sources.push(SOURCE_PATH.to_owned());
    }
    if repository.is_some() || chart.is_some() || version.is_some() {
        sources.push(REMOTE_CHART.to_owned());
    }

    match (sources.as_slice(), &settings.value.source) {
        ([_], Some(source)) => {
            let at_setting = |problem: Problem| problem.or_at(|| settings.locate(&["source", "path"]));
            let path = join("", &source.path).map_err(at_setting)?;
            view.take_from_commit(&path);
            Ok((kind_by_content(view, &path).map_err(at_setting)?, path))
        }
        ([one], None) => Ok((kind_by_name(one), child(&folder, one))),
        ([], _) => {
            let hint = "add a manifests/, kustomize/, helm/, service/, terraform/ or targets/ folder, \
                        or set `source.path` or `helm` in metadata.yaml";
            Err(Problem::new(format!("service {service} has no source")).in_file(&folder).hint(hint))
        }
        (several, _) => Err(Problem::new(format!("service {service} has several sources: {}", list(several, 6)))
            .in_file(&folder)
            .hint("keep one; further objects can go in stages/STAGE/manifests/ in this folder")),
    }
}

fn kind_by_name(name: &str) -> Kind {
    match name {
        "kustomize" => Kind::Kustomize,
        "helm" => Kind::Helm,
        REMOTE_CHART => Kind::RemoteChart,
        "service" => Kind::Definitions,
        "terraform" => Kind::Terraform,
        "targets" => Kind::Targets,
        _ => Kind::Manifests,
    }
}

fn kind_by_content(view: &View, path: &str) -> Result<Kind> {
    let Some(folder) = view.folder(path)? else {
        return Err(Problem::new(format!("there is no folder {path} at this version"))
            .hint("name it from the folder that holds .keptn"));
    };
    Ok(if folder.entries.contains_key("spec_ver") {
        Kind::Targets
    } else if kustomization::file_in(view, path)?.is_some() {
        Kind::Kustomize
    } else if !chart::folders_with_a_chart(view, path)?.is_empty() {
        Kind::Helm
    } else if folder.entries.keys().any(|name| name.ends_with(".tf")) {
        Kind::Terraform
    } else if holds_definitions(view, path)? {
        Kind::Definitions
    } else {
        Kind::Manifests
    })
}
