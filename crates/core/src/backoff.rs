//! Delays that double up to a limit.

use std::time::Duration;

#[derive(Clone)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self { initial_delay, max_delay, failures: 0 }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.failures += 1;
        self.delay(self.failures - 1)
    }

    /// Returns the delay after so many failures, for a caller that counts them itself.
    pub fn delay(&self, earlier_failures: u32) -> Duration {
        self.initial_delay.saturating_mul(1 << earlier_failures.min(20)).min(self.max_delay)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
