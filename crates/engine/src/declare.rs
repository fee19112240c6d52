//! Finds out what a service consists of, rendering it only if its key has changed.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use futures::future::try_join_all;
use serde_json::json;

use super::earlier_output::render_again;
use super::unit::{Declaration, Rewind};
use super::{Context, Revision, outputs};
use towpath_config::{Inputs, Placement, Source, Version};
use towpath_core::digest::Hasher;
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Role, Status};
use towpath_git::Ancestry;
use towpath_io::threads::blocking;
use towpath_kube::Record;
use towpath_plan::{self as plan, ClusterCache, Desired, Prerequisite};
use towpath_render::{Environment, KnownOutputs, Rendered, Scopes};

pub struct Declare {
    pub context: Context,
    pub revision: Revision,
    pub live: Arc<ClusterCache>,
    pub placement: Option<Arc<Placement>>,
    pub record: Record,
    pub previous: Option<Declaration>,
    pub is_plan_only: bool,
}

pub async fn render(
    context: &Context,
    live: &ClusterCache,
    inputs: &Arc<Inputs>,
    is_upgrade: bool,
    outputs: &Arc<KnownOutputs>,
) -> Result<Rendered, Vec<Problem>> {
    context.renderer.render(inputs, &environment(live, inputs, is_upgrade, outputs).await?).await
}

pub async fn environment(
    live: &ClusterCache,
    inputs: &Inputs,
    is_upgrade: bool,
    outputs: &Arc<KnownOutputs>,
) -> Result<Environment> {
    let key = Some(live.summarizer.key.clone());
    Ok(Environment { is_upgrade, key, outputs: outputs.clone(), ..Environment::on(&live.cluster, inputs).await? })
}

impl Declare {
    pub async fn run(self) -> Result<Declaration, Vec<Problem>> {
        let Some(placement) = &self.placement else {
            // A stage that does not load says nothing about its services, so it must not remove them.
            if let Some(stage) = self.revision.project.stage(&self.record.spec.stage)
                && !stage.problems.is_empty()
            {
                return Err(stage.problems.clone());
            }
            // Git no longer has the service. An empty declaration drops everything in its inventory.
            return Ok(Declaration { rewind: self.rewind(String::new()).await?, ..Declaration::default() });
        };
        let inputs = placement.inputs.as_ref().map_err(Vec::clone)?;
        let key = &self.live.summarizer.key;
        let status = &self.record.status;
        let discovery = self.live.cluster.discovery();
        let is_here = self.record.spec.cluster.uid == self.live.cluster.uid;
        let (outputs, lacks_outputs_of) =
            outputs::read(&self.context.home, &self.revision.project, inputs, self.is_plan_only).await?;
        let seal = |digest| {
            key.seal(if outputs.is_empty() {
                digest
            } else {
                Hasher::default().part(digest).json(&json!(outputs)).finish()
            })
        };
        let render_key = seal(self.context.renderer.key(inputs, &discovery).await?);
        let narrow_render_key = if render_key == status.render_key {
            status.narrow_render_key.clone()
        } else {
            self.context.renderer.narrow_key(inputs, &discovery).await?.map(seal).unwrap_or_default()
        };
        let mut wanted = Desired {
            render_key,
            narrow_render_key,
            inputs: seal(inputs.digest),
            outputs: Arc::new(outputs),
            namespace: inputs.namespace.clone(),
            is_upgrade: false,
        };
        // The same inputs always render the same way, so that an install does not turn into an upgrade by itself.
        wanted.is_upgrade =
            is_here && (status.upgraded || (!status.inputs.is_empty() && status.inputs != wanted.inputs));

        let mut declaration = Declaration { lacks_outputs_of, ..Declaration::default() };
        let declared = status.inventory.iter().filter(|entry| entry.role != Role::Leftover);
        let is_unchanged = is_here && wanted.is_applied(status);
        if is_unchanged && !placement.id.is_stage() {
            declaration.ids = Arc::new(declared.map(|entry| entry.id()).collect());
        } else {
            let rendered = self.rendered(inputs, &mut wanted).await?;
            let mut bare =
                rendered.objects.iter().filter(|object| plan::is_bare_namespace(&placement.id, &object.value));
            declaration.bare_namespace = bare.next().map(|object| object.value.id());
            if !is_unchanged && (self.is_plan_only || declaration.lacks_outputs_of.is_none()) {
                declaration.prerequisites =
                    Prerequisite::unapplied(&rendered, &wanted, &status.inventory, &self.live.summarizer);
            }
            declaration.set_rendered(rendered);
        }
        if !is_unchanged || status.inventory.iter().any(|entry| entry.role == Role::Leftover) {
            declaration.rewind = self.rewind(wanted.inputs.clone()).await?;
        }
        Ok(Declaration { wanted: Some(wanted), ..declaration })
    }

    async fn rendered(&self, inputs: &Arc<Inputs>, wanted: &mut Desired) -> Result<Arc<Rendered>, Vec<Problem>> {
        let previous =
            self.previous.as_ref().and_then(|previous| previous.wanted.as_ref().zip(previous.rendered.as_ref()));
        if let Some((before, rendered)) = previous
            && before.render_key == wanted.render_key
            && !rendered.is_provisional
            && rendered.unavailable_groups.is_empty()
        {
            wanted.is_upgrade = before.is_upgrade;
            let scopes = Scopes::new(Some(self.live.cluster.discovery()));
            let mut rendered = rendered.clone();
            if rendered.all().any(|object| scopes.is_misplaced(&object.value)) {
                Arc::make_mut(&mut rendered).rescope(&scopes, &inputs.namespace);
            }
            return Ok(rendered);
        }
        let is_here = self.record.spec.cluster.uid == self.live.cluster.uid;
        let status = if is_here { &self.record.status } else { &Status::default() };
        let project = &self.revision.project;
        let rendered = render_again(&self.context, &self.live, project, inputs, wanted, status).await?;
        match &inputs.source {
            Source::Helm(chart)
                if !wanted.is_upgrade
                    && self.record.status.inputs.is_empty()
                    && self.is_installed(&chart.release, &rendered).await? =>
            {
                wanted.is_upgrade = true;
                Ok(Arc::new(render_again(&self.context, &self.live, project, inputs, wanted, status).await?))
            }
            _ => Ok(Arc::new(rendered)),
        }
    }

    /// Whether this release already runs, by Helm or Flux (which name it) or by a tool that only renders.
    async fn is_installed(&self, release: &str, rendered: &Rendered) -> Result<bool> {
        // What an unfinished install has made proves nothing.
        let in_inventory: HashSet<ObjectId> = self.record.status.inventory.iter().map(|entry| entry.id()).collect();
        let telling = rendered.objects.iter().map(|object| &object.value).filter(|object| {
            !in_inventory.contains(&object.id())
                && !plan::is_prerequisite(&object.group_kind())
                && !plan::holds::is_marked_to_stay(object)
                && !object.group_kind().is_volume_claim()
        });
        let lookups = telling.map(|object| self.live.counterpart(object));
        let found = try_join_all(lookups.collect::<Vec<_>>()).await?;
        let names_it = |live: &serde_json::Value| {
            [live.annotation("meta.helm.sh/release-name"), live.label("app.kubernetes.io/instance")]
                .contains(&Some(release))
        };
        Ok(found.iter().flatten().any(names_it) || (!found.is_empty() && found.iter().all(Option::is_some)))
    }

    /// Returns a `Rewind` if the branch head is known not to descend from the one that this service last applied.
    async fn rewind(&self, inputs: String) -> Result<Option<Rewind>> {
        let revision = self.revision.clone();
        let status = self.record.status.clone();
        if revision.head().is_empty() || status.head.is_empty() || status.head == revision.head() {
            return Ok(None);
        }
        let version = self
            .placement
            .as_ref()
            .map(|placement| placement.version.clone())
            .filter(|version| !version.name.is_empty());
        blocking(move || {
            let snapshot = &revision.project.snapshot;
            let downgrade = |version: Version| {
                let commit = version.commit.as_deref().unwrap_or(revision.head());
                let is_older = match (
                    Version::semver_order(&version.name, &status.version),
                    snapshot.descent(commit, &status.commit),
                ) {
                    (Some(order), _) => order == Ordering::Less,
                    _ if status.earlier_inputs.contains(&inputs) => true,
                    // A clone made after the rewind lacks the commit, and only the project state knows what came before it.
                    (None, Ancestry::Lacks) => {
                        revision.abandoned.iter().any(|tip| tip.ancestors.iter().any(|id| commit.starts_with(id)))
                    }
                    (None, descent) => descent == Ancestry::Precedes,
                };
                if is_older { Some(format!("{} to {inputs}", status.inputs)) } else { None }
            };
            if !snapshot.descent(revision.head(), &status.head).is_known_not_to_descend() {
                return None;
            }
            Some(Rewind { downgrade: version.and_then(downgrade) })
        })
        .await
    }
}
