//! The work queue. It reconciles an object when the object changes or its timer fires, and never twice at once.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Controllers, MAX_CONCURRENT_RECONCILES, Name, Requeue, definitions, name_of, pool};
use towpath_core::backoff::Backoff;
use towpath_core::problem::Result;
use towpath_kube::{Query, Resource, WatchEvent};
use towpath_terraform::{Run, STATE_STORE_NAMESPACE, remove_shared_roles};

/// Something to reconcile. The variants are in order of priority: pools come first, since a claim may be waiting.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Target {
    Pools,
    Class(Name),
    State(Name),
}

#[derive(Default)]
struct Queue {
    dirty: BTreeSet<Target>,
    running: BTreeSet<Target>,
    timers: BTreeSet<(Instant, Target)>,
    timer_of: HashMap<Target, Instant>,
    failures: HashMap<Target, Backoff>,
    /// The states that wait for another run to end, in the order in which they came.
    queued: VecDeque<Target>,
}

impl Queue {
    /// Takes the next target to reconcile, if there is one and there is room. The pools never wait for room.
    fn start(&mut self) -> Option<Target> {
        let target = self.dirty.iter().find(|target| !self.running.contains(target))?.clone();
        if self.running.len() >= MAX_CONCURRENT_RECONCILES && target != Target::Pools {
            return None;
        }
        self.dirty.remove(&target);
        self.running.insert(target.clone());
        Some(target)
    }

    fn finish(&mut self, target: Target, outcome: Result<Requeue>) {
        self.running.remove(&target);
        let next = match outcome {
            Ok(next) => {
                self.failures.remove(&target);
                next
            }
            Err(problem) => {
                let backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(60));
                let delay = self.failures.entry(target.clone()).or_insert(backoff).next_delay();
                // A lost race with another writer is not worth a warning unless it keeps happening.
                if !problem.is_transient || delay > Duration::from_secs(2) {
                    tracing::warn!("{problem}");
                }
                Requeue { after: Some(delay), ..Requeue::default() }
            }
        };
        match self.queued.iter().position(|queued| *queued == target) {
            None if next.is_queued => self.queued.push_back(target.clone()),
            Some(place) if !next.is_queued => {
                self.queued.remove(place);
            }
            _ => {}
        }
        if !next.is_queued && matches!(target, Target::State(_)) {
            self.dirty.extend(self.queued.front().cloned());
        }
        if let Some(time) = self.timer_of.remove(&target) {
            self.timers.remove(&(time, target.clone()));
        }
        if let Some(time) = next.after.map(|delay| Instant::now() + delay.min(Duration::from_secs(3600))) {
            self.timer_of.insert(target.clone(), time);
            self.timers.insert((time, target));
        }
    }
}

impl Controllers {
    pub(super) async fn follow(&self) -> Infallible {
        let (sender, mut changes) = mpsc::unbounded_channel();
        let work = async {
            let mut queue = Queue::default();
            let mut reconciles = FuturesUnordered::new();
            loop {
                while let Some(target) = queue.start() {
                    reconciles.push(async { (self.reconcile(target.clone()).await, target) });
                }
                let timer = queue.timers.first().map(|(time, _)| *time);
                tokio::select! {
                    Some((outcome, target)) = reconciles.next() => {
                        // The pools depend on what a class's module has resolved to.
                        if matches!(target, Target::Class(_)) {
                            queue.dirty.insert(Target::Pools);
                        }
                        queue.finish(target, outcome);
                    }
                    Some(target) = changes.recv() => queue.dirty.extend([target]),
                    () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {
                        queue.dirty.extend(queue.timers.pop_first().map(|(_, target)| target));
                    }
                }
                queue.dirty.extend(std::iter::from_fn(|| changes.try_recv().ok()));
            }
        };
        let watch = async |kind: Resource, concerned: fn(&Self, &Value) -> Vec<Target>| {
            let tell = |seen| {
                if let WatchEvent::Present(object) | WatchEvent::Gone(object) = seen {
                    for target in concerned(self, &object) {
                        let _ = sender.send(target);
                    }
                }
            };
            let query = Query { metadata_only: kind == Resource::secrets(), ..Query::default() };
            self.home.follow(&kind, &query, None, tell).await
        };
        let (never, ..) = tokio::join!(
            work,
            definitions::keep_installed(&self.home),
            remove_shared_roles(&self.home),
            watch(Resource::terraform_states(), Self::of_state),
            watch(Resource::cluster_classes(), |this, class| this.if_pools(Target::Class(name_of(class)))),
            watch(Resource::cluster_claims(), |this, _| this.if_pools(Target::Pools)),
            watch(Resource::secrets(), Self::of_secret),
        );
        never
    }

    async fn reconcile(&self, target: Target) -> Result<Requeue> {
        match target {
            Target::Pools => self.pools.reconcile().await,
            Target::Class(name) => self.pools.resolve(name).await,
            Target::State(name) => self.states.reconcile(name, false).await,
        }
    }

    fn if_pools(&self, target: Target) -> Vec<Target> {
        if self.has_pools() { vec![target] } else { Vec::new() }
    }

    /// Returns what to reconcile when this TerraformState changes.
    fn of_state(&self, state: &Value) -> Vec<Target> {
        let mut targets = Vec::new();
        if pool::is_member(state) && self.has_pools() {
            targets.push(Target::Pools);
        }
        if self.is_responsible_for(state) {
            targets.push(Target::State(name_of(state)));
        }
        targets
    }

    /// Returns what to reconcile when this Secret changes. It may be a module's input, a run, or a claim's outputs.
    fn of_secret(&self, secret: &Value) -> Vec<Target> {
        let name = name_of(secret);
        let mut targets: Vec<Target> =
            self.states.invalidate_readers_of(&name).into_iter().map(Target::State).collect();
        if name.0.starts_with(STATE_STORE_NAMESPACE)
            && let Some(run) = Run::of(secret.clone())
            && (run.report().is_some() || run.is_applying())
            && self.states.knows(&run.job.object)
        {
            targets.push(Target::State(run.job.object));
        }
        targets.extend(self.pools.invalidate_readers_of(&name).into_iter().map(Target::Class));
        if self.pools.invalidate_secret(&name) {
            targets.push(Target::Pools);
        }
        targets
    }
}
