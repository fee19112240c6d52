//! Starts the task that each dirty service needs.

use std::sync::Arc;

use tokio::time::Instant;

use super::results::Finished;
use super::{Mode, Scheduler};
use crate::declare::Declare;
use crate::index::Index;
use crate::service_context::Neighbourhood;
use crate::step::{Done, Duty, Step};
use crate::unit::{Unit, UnitId};
use towpath_config::ClusterRef;
use towpath_core::problem::Result;
use towpath_plan::{ClusterCache, Replacement, ServiceContext};
use towpath_render::Scopes;

/// For each cluster. More would only queue for its connections, holding their plans meanwhile.
const STEPS_AT_ONCE: usize = 32;
const LOOKS_FOR_EACH_STEP: usize = 8;

impl Scheduler {
    pub(super) fn start_tasks(&mut self) {
        self.follow_discoverys();
        self.start_dirty();
        // A render drops the index, and one outside the scope is followed by no step that would make it anew.
        if self.tasks.is_empty() && self.targets.values().any(|target| !target.unrested.is_empty()) {
            self.refresh_index();
        }
        if self.index.is_some() {
            self.find_affected();
            self.start_dirty();
        }
    }

    /// Marks those whose surroundings have changed. Behind a queue they would wait anyway, so there it is done only so
    /// often that its cost for each step does not grow with their number.
    fn find_affected(&mut self) {
        let mut unrested = Vec::new();
        for target in self.targets.values_mut() {
            if target.queue.is_empty() || target.steps_ended * LOOKS_FOR_EACH_STEP >= target.unrested.len() {
                target.steps_ended = 0;
                unrested.extend(target.unrested.iter().cloned());
            }
        }
        unrested.retain(|id| {
            let unit = self.units.get(id).filter(|unit| !unit.is_busy && !self.parked.contains(id));
            unit.is_some_and(|unit| self.service_context(id, unit) != unit.service_context)
        });
        self.dirty.extend(unrested);
    }

    fn start_dirty(&mut self) {
        loop {
            while let Some(id) = self.dirty.pop_first() {
                if let Some((cluster, _)) = self.ready_for_step(&id) {
                    self.targets.entry(cluster).and_modify(|target| target.queue.push(id));
                }
            }
            let Some(id) = self.next_queued() else { return };
            if let Some((cluster, live)) = self.ready_for_step(&id) {
                self.start_step(id, cluster, live);
            }
        }
    }

    fn next_queued(&mut self) -> Option<UnitId> {
        self.targets.values_mut().filter(|target| target.busy < STEPS_AT_ONCE).find_map(|target| target.queue.pop())
    }

    /// New kinds can change what a chart renders, and where an object belongs.
    fn follow_discoverys(&mut self) {
        let mut changed = Vec::new();
        for (name, target) in &mut self.targets {
            if let Some(live) =
                target.reached().cloned().filter(|live| !Arc::ptr_eq(&live.cluster.discovery(), &target.discovery))
            {
                live.drop_unserved_kinds();
                target.discovery = live.cluster.discovery();
                changed.push(name.clone());
            }
        }
        for id in
            changed.iter().filter(|_| self.mode != Mode::Plan).flat_map(|name| self.units_on(name)).collect::<Vec<_>>()
        {
            self.units.entry(id.clone()).and_modify(|unit| unit.needs_declaring = true);
            self.dirty.insert(id);
        }
    }

    /// Where its step would go, if that is what it needs next. Whatever else it needs is set going.
    fn ready_for_step(&mut self, id: &UnitId) -> Option<(ClusterRef, Result<Arc<ClusterCache>>)> {
        let unit = self.units.get_mut(id)?;
        if unit.is_busy {
            unit.is_overtaken = true;
            return None;
        }
        if self.forgotten.remove(&unit.record.uid) {
            self.forget(id);
            return None;
        }
        let cluster = unit.cluster.clone();
        let is_patient = self.mode != Mode::Serve || Instant::now() < self.patience_ends;
        match self.targets.get(&cluster)?.live.clone() {
            None => _ = self.parked.insert(id.clone()),
            Some(Ok(live)) if unit.needs_declaring => self.start_declaring(id.clone(), live),
            Some(_) if !self.is_stepped(&id.service) => {}
            Some(Ok(live)) if is_patient && self.is_unsettled(&live.cluster.uid) => _ = self.parked.insert(id.clone()),
            Some(live) => return Some((cluster, live)),
        }
        None
    }

    /// Its record was deleted, so whatever Git still declares is taken up afresh, and the rest is abandoned.
    fn forget(&mut self, id: &UnitId) {
        self.index = None;
        let Some(old) = self.remove_unit(id).filter(|unit| unit.placement.is_some()) else { return };
        let record = Unit::blank_record(&self.revision.project.name, &id.service);
        self.units.insert(id.clone(), Unit { placement: old.placement, cluster: old.cluster, ..Unit::new(record) });
        self.outdate(id);
    }

    pub(super) fn remove_unit(&mut self, id: &UnitId) -> Option<Unit> {
        let unit = self.units.remove(id)?;
        self.targets.entry(unit.cluster.clone()).and_modify(|target| target.drop_unit(id));
        self.unpark();
        Some(unit)
    }

    fn start_declaring(&mut self, id: UnitId, live: Arc<ClusterCache>) {
        let Some(unit) = self.units.get_mut(&id) else { return };
        (unit.is_busy, unit.is_being_declared, unit.needs_declaring) = (true, true, false);
        let declare = Declare {
            context: self.context.clone(),
            revision: self.revision.clone(),
            live,
            placement: unit.placement.clone(),
            record: unit.record.clone(),
            previous: unit.declared().cloned(),
            is_preview: self.mode == Mode::Plan,
        };
        self.tasks.spawn(async move { Finished::Declared(id, Box::new(declare.run().await)) });
    }

    fn is_unsettled(&self, cluster: &str) -> bool {
        self.targets.values().any(|target| {
            !target.undeclared.is_empty() && target.reached().is_some_and(|live| live.cluster.uid == cluster)
        })
    }

    fn start_step(&mut self, id: UnitId, cluster: ClusterRef, live: Result<Arc<ClusterCache>>) {
        self.refresh_index();
        let Some(unit) = self.units.get(&id) else { return };
        let service_context = self.service_context(&id, unit);
        // Stepping before those that it needs would only record a wait that is over in a moment.
        let is_founder = unit.declared().is_some_and(|declared| !declared.prerequisites.is_empty());
        let goes_first = match &service_context.replacement {
            Some(Replacement::Untried(new_service)) => Some(new_service),
            _ if self.mode == Mode::Plan || is_founder => None,
            _ => service_context.coming.values().next(),
        };
        if let Some(other) = goes_first {
            self.parked_behind.entry(other.clone()).or_default().push(id.clone());
            self.parked.insert(id);
            return;
        }
        if self.mode != Mode::Plan && service_context.gate.is_none() && self.drop_early_lookups(&id) {
            self.dirty.insert(id);
            return;
        }
        let Some(unit) = self.units.get(&id) else { return };
        let step = Step {
            context: self.context.clone(),
            revision: self.revision.clone(),
            foresight: self.foresight.clone(),
            latest_project_state: self.latest_project_state.clone(),
            started: Instant::now(),
            duty: match self.mode {
                _ if !self.is_in_scope(&id.service) => Duty::Observe,
                Mode::Plan => Duty::Preview,
                _ => Duty::Sync,
            },
            cluster: cluster.clone(),
            live,
            placement: unit.placement.clone(),
            declaration: unit.declaration.clone().unwrap_or(Err(Vec::new())),
            service_context: service_context.clone(),
            suspension: self.suspension(&id.service).cloned(),
            resting: unit.fights.resting(Instant::now()),
            fights: unit.fights.explanations(),
            may_retry: unit.may_retry,
            is_first: unit.outcome.is_none(),
            is_examined: self.focus.examined.contains(&id.service),
            done: Done::starting_from(unit.record.clone(), unit.is_unsaved),
        };
        self.units.entry(id.clone()).and_modify(|unit| (unit.is_busy, unit.service_context) = (true, service_context));
        self.targets.entry(cluster.clone()).and_modify(|target| target.busy += 1);
        self.tasks.spawn(async move { Finished::Stepped(id, cluster, Box::new(step.run().await)) });
    }

    /// A chart is first rendered before its dependencies exist, or the namespace that gives a tenant its rights.
    /// Returns whether it is to be declared again.
    fn drop_early_lookups(&mut self, id: &UnitId) -> bool {
        let Some(unit) = self.units.get_mut(id).filter(|unit| !unit.has_looked_up_in_turn) else { return false };
        let has_waited = self.context.home.tenant().is_some()
            || unit.placement.as_ref().is_some_and(|placement| !placement.depends_on.is_empty());
        let Some(Ok(declared)) = unit.declaration.as_mut().filter(|_| has_waited) else { return false };
        unit.has_looked_up_in_turn = declared.rendered.take_if(|rendered| rendered.looks_up).is_some();
        unit.needs_declaring |= unit.has_looked_up_in_turn;
        unit.has_looked_up_in_turn
    }

    fn refresh_index(&mut self) {
        if self.index.is_some() {
            return;
        }
        // Until another service's definition is applied, only its render tells where its objects belong.
        for (name, target) in &self.targets {
            let mut scopes = Scopes::new(Some(target.discovery.clone()));
            let founders = self
                .units
                .values()
                .filter(|unit| unit.cluster == *name)
                .filter_map(Unit::declared)
                .filter(|declared| !declared.prerequisites.is_empty());
            scopes.learn(founders.flat_map(|declared| declared.rendered.iter().flat_map(|rendered| &rendered.objects)));
            let units = self.units.values_mut().filter(|unit| unit.cluster == *name && scopes.has_learnt());
            for declared in units.filter_map(|unit| unit.declaration.as_mut()?.as_mut().ok()) {
                let misplaced = declared
                    .rendered
                    .clone()
                    .filter(|rendered| rendered.all().any(|object| scopes.is_misplaced(&object.value)));
                if let Some((mut rendered, wanted)) = misplaced.zip(declared.wanted.as_ref()) {
                    Arc::make_mut(&mut rendered).rescope(&scopes, &wanted.namespace);
                    declared.set_rendered(rendered);
                }
            }
        }
        self.index = Some(Index::new(&self.revision.project, &self.units, |unit| self.cluster_uid(unit)));
    }

    fn service_context(&self, id: &UnitId, unit: &Unit) -> ServiceContext {
        let target = self.targets.get(&unit.cluster);
        let (Some(index), Some(target), Some(cluster)) = (&self.index, target, self.cluster_uid(unit)) else {
            return ServiceContext::default();
        };
        let neighbourhood = Neighbourhood {
            project: &self.revision.project,
            units: &self.units,
            index,
            cluster,
            discovery: &target.discovery,
            is_here: &|other| self.cluster_uid(other) == Some(cluster),
            is_passive: &|service| !self.is_in_scope(service) || self.suspension(service).is_some(),
            suspensions: &self.suspensions,
            is_unsettled: self.is_unsettled(cluster),
            is_preview: self.mode == Mode::Plan,
            confirmed: &self.confirmed,
            project_rename: self.project_rename.as_ref(),
        };
        neighbourhood.around(id, unit)
    }
}
