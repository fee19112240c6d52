//! A work queue that runs at most one task at a time for each key, and loses no event that arrives meanwhile.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{Notify, mpsc};

/// The state of a key whose task is running.
#[derive(Default)]
struct ActiveTask {
    notify: Arc<Notify>,
    /// The key arrived again while its task was running.
    must_run_again: bool,
}

/// Starts `work` for each key that arrives. If that key's task is already running, the task is notified, and is
/// started once more after it has ended.
pub async fn run_one_task_per_key<K: Clone + Eq + Hash, F: Future<Output = ()>>(
    keys: &mut mpsc::UnboundedReceiver<K>,
    work: impl Fn(K, Arc<Notify>) -> F,
) -> Infallible {
    let mut active = HashMap::<K, ActiveTask>::new();
    let mut running = FuturesUnordered::new();
    loop {
        let key = tokio::select! {
            Some(key) = keys.recv() => key,
            Some(key) = running.next() => match active.remove(&key) {
                Some(task) if task.must_run_again => key,
                _ => continue,
            },
            else => std::future::pending().await,
        };
        match active.entry(key.clone()) {
            Entry::Occupied(mut entry) => {
                entry.get().notify.notify_one();
                entry.get_mut().must_run_again = true;
            }
            Entry::Vacant(entry) => {
                let work = work(key.clone(), entry.insert(ActiveTask::default()).notify.clone());
                running.push(async move {
                    work.await;
                    key
                });
            }
        }
    }
}
