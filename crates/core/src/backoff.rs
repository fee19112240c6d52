//! Delays that double up to a limit.

use std::time::Duration;

#[derive(Clone)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.failures += 1;
        self.delay(self.failures - 1)
    }

    /// For a caller that keeps the count itself.
    pub fn delay(&self, earlier_failures: u32) -> Duration {
        self.first.saturating_mul(1 << earlier_failures.min(20)).min(self.longest)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
