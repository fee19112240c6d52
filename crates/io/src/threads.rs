//! Helpers for sharing state between threads, and for running blocking work from async code.

use std::sync::{Mutex, MutexGuard, PoisonError};

use towpath_core::problem::{Problem, Result};

/// Locks a mutex even if it is poisoned. Use it for data that stays usable after a panic, such as a cache.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking work off the async runtime.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Problem::new(format!("a background task ended: {error}")).hint("please report this"))
}
