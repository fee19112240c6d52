//! Turns a repository that Keptn kept into a `.keptn` folder, and writes it only if every stage renders as before.
//!
//! Start with [`from_keptn`]. `read` loads Keptn's files, `layout` decides the new ones, `proof` renders both and
//! compares them, and `write` commits the result.

mod advice;
mod chart;
mod keptn;
mod layers;
mod layout;
mod leftovers;
mod proof;
mod read;
mod shipyard;
mod tree;
mod values;
mod write;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use self::keptn::Keptn;
use self::layout::Layout;
pub use self::leftovers::Leftover;
use towpath_core::problem::{Problem, Result};
use towpath_git::{CONFIG_FOLDER, Origin, Snapshot};
use towpath_io::threads::blocking;
use towpath_render::Renderer;

pub struct Options {
    pub project: Option<String>,
    pub is_dry_run: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub project: String,
    pub branch: String,
    pub dry_run: bool,
    /// An earlier run made the commit, and this one only the tags that were missing.
    pub resumed: bool,
    pub commit: Option<String>,
    pub files: Vec<String>,
    pub tags: Vec<String>,
    pub proved: Vec<Proved>,
    pub not_carried: Vec<Leftover>,
    pub warnings: Vec<Problem>,
    /// Why tags are missing although the commit is made.
    pub unfinished: Option<Problem>,
}

/// A service that renders the same in a stage before and after.
#[derive(Serialize)]
pub struct Proved {
    pub stage: String,
    pub service: String,
    pub version: String,
    pub release: String,
    pub objects: usize,
}

pub async fn from_keptn(origin: Origin, renderer: &Renderer, options: Options) -> Result<Report, Vec<Problem>> {
    let Options { project, is_dry_run } = options;
    let source = origin.clone();
    let base = blocking(move || source.snapshot()).await??;
    if base.find(None, CONFIG_FOLDER)?.is_some() {
        return Ok(blocking(move || write::resume(&origin, &base, is_dry_run)).await??);
    }
    let source = origin.clone();
    let snapshot = base.clone();
    let keptn = Arc::new(blocking(move || read::project(&source, &snapshot, project)).await??);
    let (layout, mut report) = prove(renderer, &base, &keptn).await?;
    Ok(blocking(move || {
        write::check(&base, &layout)?;
        report.dry_run = is_dry_run;
        if !is_dry_run {
            let commit = write::commit(&origin, &base, &keptn, &layout)?;
            let at_head = layout.versions.iter().filter(|version| version.is_at_head());
            report.unfinished = write::tag(&origin, &base, &commit, at_head.map(layout::Version::tag)).err();
            report.commit = Some(commit);
        }
        Ok::<_, Problem>(report)
    })
    .await??)
}

/// Finds a layout that renders as Keptn's files do. A service that differs is tried again with fewer shared values.
async fn prove(
    renderer: &Renderer,
    base: &Snapshot,
    keptn: &Arc<Keptn>,
) -> Result<(Arc<Layout>, Report), Vec<Problem>> {
    let mut before = proof::before(renderer, base, keptn).await?;
    let mut cautious = BTreeSet::new();
    let layout = loop {
        let project = keptn.clone();
        let services = cautious.clone();
        let layout = Arc::new(blocking(move || Layout::new(&project, &services)).await?);
        let after = proof::after(renderer, base, keptn, &layout).await?;
        let mut failures = proof::compare(&before, &after);
        if !failures.is_empty() {
            // A chart that prints the time can render alike twice in a row, and still differ a second later.
            proof::mark_nondeterministic(&mut before, &proof::before(renderer, base, keptn).await?);
            failures = proof::compare(&before, &after);
        }
        let known = cautious.len();
        cautious.extend(failures.iter().map(|(id, _)| id.service.clone()));
        if failures.is_empty() {
            break layout;
        } else if cautious.len() == known {
            return Err(failures.into_iter().map(|(id, problem)| keptn.locate_problem(&id, problem)).collect());
        }
    };
    let mut warnings = advice::of(keptn, &layout, &before);
    warnings.extend(proof::validate(renderer, base, &layout).await?);
    let proved = before.iter().filter_map(|(id, objects)| {
        Some(Proved {
            stage: id.stage.clone(),
            service: id.service.clone(),
            version: layout.version_of(id)?.name.clone(),
            release: keptn.release(id),
            objects: objects.len(),
        })
    });
    let mut proved: Vec<Proved> = proved.collect();
    proved.sort_by_key(|proved| keptn.stages.iter().position(|stage| stage.name == proved.stage));
    let report = Report {
        project: keptn.name.clone(),
        branch: keptn.branch.clone(),
        files: layout.pinned(None).iter().map(|(path, _)| path.to_owned()).collect(),
        tags: layout.versions.iter().map(layout::Version::tag).collect(),
        proved,
        not_carried: keptn.leftovers.clone(),
        warnings,
        ..Report::default()
    };
    Ok((layout, report))
}
