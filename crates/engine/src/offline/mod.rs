//! What can be told from the repository alone.

mod validate;

use std::sync::Arc;

use futures::{StreamExt, stream};

pub use validate::{conflicts, validate, validate_edits, validate_head};

use towpath_config::{Placement, Project};
use towpath_core::problem::{Problem, Result};
use towpath_kube::Scope;
use towpath_render::{Environment, Rendered, Renderer, Scopes};

const RENDERS_AT_ONCE: usize = 64;

pub type Render = (Arc<Placement>, Result<Rendered, Vec<Problem>>);

/// Renders the services in the shipyard's order, with each stage's own objects first.
pub async fn render(renderer: &Renderer, project: &Project, scope: &Scope) -> Vec<Render> {
    let mut placements: Vec<_> =
        project.placements.values().filter(|placement| scope.covers(&placement.id)).cloned().collect();
    placements.sort_by_cached_key(|placement| project.stage_rank(&placement.id.stage));
    render_each(renderer, placements, &Environment::offline()).await
}

async fn render_each(renderer: &Renderer, placements: Vec<Arc<Placement>>, environment: &Environment) -> Vec<Render> {
    let renders = placements.into_iter().map(|placement| async {
        let rendered = match &placement.inputs {
            Ok(inputs) => renderer.render(inputs, environment).await,
            Err(problems) => Err(problems.clone()),
        };
        (placement, rendered)
    });
    let mut renders: Vec<Render> = stream::iter(renders.collect::<Vec<_>>()).buffered(RENDERS_AT_ONCE).collect().await;
    let mut scopes = Scopes::new(None);
    scopes.learn(renders.iter().flat_map(|(_, rendered)| rendered).flat_map(|rendered| &rendered.objects));
    if !scopes.has_custom_kinds() {
        return renders;
    }
    for (placement, rendered) in &mut renders {
        if let (Ok(inputs), Ok(rendered)) = (&placement.inputs, rendered) {
            rendered.rescope(&scopes, &inputs.namespace);
        }
    }
    renders
}
