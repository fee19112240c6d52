//! Limits concurrent requests to an API server. The limit halves when the server throttles a request, and grows slowly
//! while the server keeps up.

use std::sync::Mutex;

use tokio::sync::{Semaphore, SemaphorePermit};

use towpath_io::threads::lock;

const MAX_CONCURRENT_REQUESTS: usize = 32;

pub struct ConcurrencyLimiter {
    semaphore: Semaphore,
    window: Mutex<Window>,
}

struct Window {
    /// This many requests may be in flight at once.
    size: usize,
    /// This many permits were in use when the limit fell, and are discarded as they are returned.
    excess: usize,
    responses: usize,
    /// This counts the times that the limit fell. Requests that were sent together are throttled together, and must
    /// halve it only once.
    generation: u64,
}

/// The right to have one request in flight.
pub struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    inner: Option<SemaphorePermit<'a>>,
    generation: u64,
}

impl Default for ConcurrencyLimiter {
    fn default() -> Self {
        let window = Window { size: MAX_CONCURRENT_REQUESTS, excess: 0, responses: 0, generation: 0 };
        Self { semaphore: Semaphore::new(MAX_CONCURRENT_REQUESTS), window: Mutex::new(window) }
    }
}

impl ConcurrencyLimiter {
    pub async fn acquire(&self) -> Permit<'_> {
        let inner = self.semaphore.acquire().await.ok();
        Permit { limiter: self, inner, generation: lock(&self.window).generation }
    }
}

impl Permit<'_> {
    pub fn record_response(&self) {
        let mut window = lock(&self.limiter.window);
        window.responses += 1;
        if window.responses >= window.size && window.size < MAX_CONCURRENT_REQUESTS && window.excess == 0 {
            window.size += 1;
            window.responses = 0;
            self.limiter.semaphore.add_permits(1);
        }
    }

    pub fn record_throttling(&mut self) {
        let mut window = lock(&self.limiter.window);
        if self.generation == window.generation {
            let reduction = window.size / 2;
            window.excess += reduction - self.limiter.semaphore.forget_permits(reduction);
            window.size -= reduction;
            window.responses = 0;
            window.generation += 1;
        }
        self.generation = window.generation;
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut window = lock(&self.limiter.window);
        let Some(inner) = self.inner.take() else { return };
        if window.excess > 0 {
            window.excess -= 1;
            inner.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn acquire_all(limiter: &ConcurrencyLimiter) -> Vec<Permit<'_>> {
        std::iter::from_fn(|| limiter.acquire().now_or_never()).collect()
    }

    #[test]
    fn each_burst_of_refusals_halves_it_down_to_one_and_answers_bring_it_back() {
        let limiter = ConcurrencyLimiter::default();
        for expected in [32, 16, 8, 4, 2, 1, 1] {
            let mut permits = acquire_all(&limiter);
            assert_eq!(permits.len(), expected);
            for permit in &mut permits {
                permit.record_throttling();
            }
        }
        for expected in (1..=32).chain([32]) {
            let permits = acquire_all(&limiter);
            assert_eq!(permits.len(), expected);
            for permit in &permits {
                permit.record_response();
            }
        }
    }
}
