//! Turns changes in the cluster, and time, into looks: one at a time for each object.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Controllers, LOOKS_AT_ONCE, Name, Next, definitions, name_of, pool};
use towpath_core::backoff::Backoff;
use towpath_core::problem::Result;
use towpath_kube::{Query, Resource, WatchEvent};
use towpath_terraform::{Run, STATE_STORE_NAMESPACE, remove_shared_roles};

/// The pools come first, since a claim is waiting.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Subject {
    Pools,
    Class(Name),
    State(Name),
}

#[derive(Default)]
struct Queue {
    dirty: BTreeSet<Subject>,
    busy: BTreeSet<Subject>,
    alarms: BTreeSet<(Instant, Subject)>,
    alarm_of: HashMap<Subject, Instant>,
    failures: HashMap<Subject, Backoff>,
    /// The states that wait for another run to end, in the order in which they came.
    queued: VecDeque<Subject>,
}

impl Queue {
    fn start(&mut self) -> Option<Subject> {
        let has_room = self.busy.len() < LOOKS_AT_ONCE;
        let subject = self.dirty.iter().find(|subject| !self.busy.contains(subject))?.clone();
        (has_room || subject == Subject::Pools).then(|| {
            self.dirty.remove(&subject);
            self.busy.insert(subject.clone());
            subject
        })
    }

    fn finish(&mut self, subject: Subject, outcome: Result<Next>) {
        self.busy.remove(&subject);
        let next = match outcome {
            Ok(next) => {
                self.failures.remove(&subject);
                next
            }
            Err(problem) => {
                let backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(60));
                let delay = self.failures.entry(subject.clone()).or_insert(backoff).next_delay();
                // Losing a race to another writer is no news.
                if !problem.is_transient || delay > Duration::from_secs(2) {
                    tracing::warn!("{problem}");
                }
                Next { after: Some(delay), ..Next::default() }
            }
        };
        match self.queued.iter().position(|queued| *queued == subject) {
            None if next.is_queued => self.queued.push_back(subject.clone()),
            Some(place) if !next.is_queued => _ = self.queued.remove(place),
            _ => {}
        }
        if !next.is_queued && matches!(subject, Subject::State(_)) {
            self.dirty.extend(self.queued.front().cloned());
        }
        if let Some(time) = self.alarm_of.remove(&subject) {
            self.alarms.remove(&(time, subject.clone()));
        }
        if let Some(time) = next.after.map(|delay| Instant::now() + delay.min(Duration::from_secs(3600))) {
            self.alarm_of.insert(subject.clone(), time);
            self.alarms.insert((time, subject));
        }
    }
}

impl Controllers {
    pub(super) async fn follow(&self) -> Infallible {
        let (sender, mut news) = mpsc::unbounded_channel();
        let work = async {
            let (mut queue, mut looks) = (Queue::default(), FuturesUnordered::new());
            loop {
                while let Some(subject) = queue.start() {
                    looks.push(async { (self.look(subject.clone()).await, subject) });
                }
                let alarm = queue.alarms.first().map(|(time, _)| *time);
                tokio::select! {
                    Some((outcome, subject)) = looks.next() => {
                        // The pools go by what a class's module has turned out to be.
                        queue.dirty.extend(matches!(subject, Subject::Class(_)).then_some(Subject::Pools));
                        queue.finish(subject, outcome);
                    }
                    Some(subject) = news.recv() => queue.dirty.extend([subject]),
                    () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {
                        queue.dirty.extend(queue.alarms.pop_first().map(|(_, subject)| subject));
                    }
                }
                queue.dirty.extend(std::iter::from_fn(|| news.try_recv().ok()));
            }
        };
        let watch = async |kind: Resource, concerned: fn(&Self, &Value) -> Vec<Subject>| {
            let tell = |seen| {
                if let WatchEvent::Present(object) | WatchEvent::Gone(object) = seen {
                    concerned(self, &object).into_iter().for_each(|subject| _ = sender.send(subject));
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
            watch(Resource::cluster_classes(), |this, class| this.if_pools(Subject::Class(name_of(class)))),
            watch(Resource::cluster_claims(), |this, _| this.if_pools(Subject::Pools)),
            watch(Resource::secrets(), Self::of_secret),
        );
        never
    }

    async fn look(&self, subject: Subject) -> Result<Next> {
        match subject {
            Subject::Pools => self.pools.look().await,
            Subject::Class(name) => self.pools.resolve(name).await,
            Subject::State(name) => self.states.look(name, false).await,
        }
    }

    fn if_pools(&self, subject: Subject) -> Vec<Subject> {
        self.has_pools().then_some(subject).into_iter().collect()
    }

    fn of_state(&self, state: &Value) -> Vec<Subject> {
        let pools = if pool::is_member(state) { self.if_pools(Subject::Pools) } else { Vec::new() };
        pools.into_iter().chain(self.looks_after(state).then(|| Subject::State(name_of(state)))).collect()
    }

    fn of_secret(&self, secret: &Value) -> Vec<Subject> {
        let name = name_of(secret);
        let has_news = |run: &Run| run.report().is_some() || run.is_applying();
        let run = name.0.starts_with(STATE_STORE_NAMESPACE).then(|| Run::of(secret.clone())).flatten().filter(has_news);
        let of_run = run.map(|run| run.job.object).filter(|state| self.states.knows(state));
        let states = self.states.outdate_readers_of(&name).into_iter().chain(of_run).map(Subject::State);
        let classes = self.pools.outdate_readers_of(&name).into_iter().map(Subject::Class);
        states.chain(classes).chain(self.pools.doubt_secret(&name).then_some(Subject::Pools)).collect()
    }
}
