//! At most one piece of work at a time for each key, with no news lost between two.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{Notify, mpsc};

/// Starts `work` for each key that arrives. If that key's work is under way, it is notified, and started once more
/// after it has ended.
pub async fn one_for_each<K: Clone + Eq + Hash, F: Future<Output = ()>>(
    keys: &mut mpsc::UnboundedReceiver<K>,
    work: impl Fn(K, Arc<Notify>) -> F,
) -> Infallible {
    let (mut under_way, mut running) = (HashMap::<K, (Arc<Notify>, bool)>::new(), FuturesUnordered::new());
    loop {
        let key = tokio::select! {
            Some(key) = keys.recv() => key,
            Some(key) = running.next() => match under_way.remove(&key) {
                Some((_, true)) => key,
                _ => continue,
            },
            else => std::future::pending().await,
        };
        match under_way.entry(key.clone()) {
            Entry::Occupied(mut entry) => {
                entry.get().0.notify_one();
                entry.get_mut().1 = true;
            }
            Entry::Vacant(entry) => {
                let work = work(key.clone(), entry.insert(Default::default()).0.clone());
                running.push(async move {
                    work.await;
                    key
                });
            }
        }
    }
}
