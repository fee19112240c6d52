//! What each service of a stage declares at the branch head, whatever version the stage pins.
//!
//! An object that moves between two pinned services leaves one before it reaches the other, or the reverse. Only the
//! head shows that it is a move. It takes renders, so it is worked out only when an object is dropped or shared.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::{Mutex, OnceCell};

use super::{Context, declare};
use towpath_config::{Placement, Project};
use towpath_core::digest::Digest;
use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_core::problem::Result;
use towpath_io::threads::blocking;
use towpath_plan::ClusterCache;

type Ids = Arc<BTreeSet<ObjectId>>;

enum AtHead {
    Declares(Ids),
    DoesNotRender(Box<Placement>),
}

/// What each service declares at the head. Services whose pinned version equals the head are left out.
type Differing = BTreeMap<String, AtHead>;

pub struct HeadDeclarations {
    project: Arc<Project>,
    stages: HashMap<String, OnceCell<Differing>>,
    /// Caches the objects of each render by the digest of its inputs. The cache is kept from one commit to the next.
    known: Arc<Mutex<HashMap<Digest, Ids>>>,
    /// For each location of a Terraform state that nothing uses yet, the first service whose plan has resolved to it.
    pub state_locations: Mutex<HashMap<String, ServiceId>>,
}

impl HeadDeclarations {
    pub fn new(project: Arc<Project>, previous: Option<&Self>) -> Self {
        let stages = project.stages.iter().map(|stage| (stage.name.clone(), OnceCell::new())).collect();
        Self {
            project,
            stages,
            state_locations: Mutex::default(),
            known: previous.map(|previous| previous.known.clone()).unwrap_or_default(),
        }
    }

    /// Takes each object with the services that declare it now, and returns it with those that do at the head.
    pub async fn declarers(
        &self,
        context: &Context,
        live: &ClusterCache,
        stage: &str,
        mut objects: BTreeMap<ObjectId, BTreeSet<String>>,
    ) -> Result<BTreeMap<ObjectId, BTreeSet<String>>> {
        if objects.is_empty() {
            return Ok(BTreeMap::new());
        }
        let Some(cell) = self.stages.get(stage) else { return Ok(BTreeMap::new()) };
        let differing = cell.get_or_try_init(|| self.render_differing(context, live, stage)).await?;
        for (id, services) in &mut objects {
            services.retain(|service| {
                service.is_empty() || (self.project.services.contains(service) && !differing.contains_key(service))
            });
            let declaring = differing.iter().filter(|(_, at_head)| match at_head {
                AtHead::Declares(ids) => ids.contains(id),
                AtHead::DoesNotRender(placement) => placement.may_declare(&id.name),
            });
            services.extend(declaring.map(|(service, _)| service.clone()));
        }
        Ok(objects)
    }

    async fn render_differing(&self, context: &Context, live: &ClusterCache, stage: &str) -> Result<Differing> {
        let project = self.project.clone();
        let name = stage.to_owned();
        let placements = blocking(move || {
            let differs = |service: &String| {
                let pinned = project.placements.get(&ServiceId::new(&name, service));
                if pinned.is_some_and(|pinned| pinned.version == towpath_config::Version::head()) {
                    return None;
                }
                project
                    .at_head(project.stage(&name)?, service)
                    .filter(|head| pinned.is_none_or(|pinned| pinned.digest() != head.digest()))
            };
            project.services.iter().filter_map(differs).collect::<Vec<_>>()
        });
        let renders = placements.await?.into_iter().map(|placement| async {
            let ids = self.ids(context, live, &placement).await;
            (placement.id.service.clone(), ids.map_or(AtHead::DoesNotRender(Box::new(placement)), AtHead::Declares))
        });
        Ok(join_all(renders.collect::<Vec<_>>()).await.into_iter().collect())
    }

    async fn ids(&self, context: &Context, live: &ClusterCache, placement: &Placement) -> Option<Ids> {
        let inputs = placement.inputs.as_ref().ok()?;
        if let Some(ids) = self.known.lock().await.get(&inputs.digest) {
            return Some(ids.clone());
        }
        let rendered = declare::render(context, live, inputs, true, &Arc::default()).await.ok()?;
        let ids: Ids = Arc::new(rendered.all().map(|object| object.value.id()).collect());
        let mut known = self.known.lock().await;
        if known.len() > 2 * self.project.services.len() * self.project.stages.len() {
            known.clear();
        }
        known.insert(inputs.digest, ids.clone());
        Some(ids)
    }
}
