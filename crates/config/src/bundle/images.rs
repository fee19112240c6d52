//! Reads a bundle's `imagelist.txt`, in which each image must have its registry and its tag.

use super::{TargetBundle, lines};
use crate::SourceFile;
use crate::view::child;

impl TargetBundle {
    /// Finds `imagelist.txt` in the bundle or else in the chart, where the specification's own example keeps it.
    pub(super) fn image_list<'a>(&'a self, chart: &'a [SourceFile]) -> Option<&'a SourceFile> {
        let of_chart = || self.files.get(&child(self.chart.as_ref()?, "imagelist.txt"));
        self.own("imagelist.txt").or_else(of_chart).or_else(|| chart.iter().find(|file| file.path == "imagelist.txt"))
    }

    pub fn images(&self, chart: &[SourceFile]) -> Vec<String> {
        self.image_list(chart).into_iter().flat_map(lines).map(|(_, image)| image).collect()
    }
}

fn has_registry(image: &str) -> bool {
    image.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost")
}

fn has_tag(image: &str) -> bool {
    image.rsplit('/').next().is_some_and(|name| name.contains(':'))
}

pub(super) fn is_qualified(image: &str) -> bool {
    has_registry(image) && has_tag(image)
}

/// Adds the registry, organisation and tag that a container runtime would assume.
pub fn full_image_name(image: &str) -> String {
    let on_docker_hub = if has_registry(image) { image.strip_prefix("docker.io/") } else { Some(image) };
    let name = match on_docker_hub {
        Some(name) if name.contains('/') => format!("docker.io/{name}"),
        Some(name) => format!("docker.io/library/{name}"),
        None => image.to_owned(),
    };
    if has_tag(&name) { name } else { name + ":latest" }
}
