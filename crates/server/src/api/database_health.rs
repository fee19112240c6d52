//! Remembers for a few seconds that the database is down, so that an emergency stop does not wait for it at each step.
//!
//! The database is still tried in that time, but only briefly. Its return is therefore noticed at once.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use towpath_core::problem::{Problem, Result};
use towpath_io::threads::lock;

/// A database that has not answered after this long counts as down.
const TIMEOUT: Duration = Duration::from_secs(3);
const TIMEOUT_WHILE_DOWN: Duration = Duration::from_millis(250);
const FAILURE_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct DatabaseHealth {
    last_failure: Mutex<Option<Instant>>,
}

impl DatabaseHealth {
    fn is_down_at(&self, now: Instant) -> bool {
        lock(&self.last_failure).is_some_and(|failure| now < failure + FAILURE_MEMORY)
    }

    /// Returns how long a request should wait for the database now.
    pub fn timeout(&self) -> Duration {
        if self.is_down_at(Instant::now()) { TIMEOUT_WHILE_DOWN } else { TIMEOUT }
    }

    /// Runs a query with the full timeout, and remembers whether it failed.
    pub async fn query<T>(&self, query: impl Future<Output = Result<T>>) -> Result<T> {
        let result = within(TIMEOUT, query).await;
        *lock(&self.last_failure) = if result.is_ok() { None } else { Some(Instant::now()) };
        result
    }

    /// Runs a query whose caller can do without the answer. It gives up early if the database was down a moment ago.
    pub async fn query_briefly<T>(&self, query: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.is_down_at(Instant::now()) {
            return self.query(query).await;
        }
        // A failure here is not remembered. If it were, a database that is merely slow would count as down for ever.
        let answer = within(TIMEOUT_WHILE_DOWN, query).await?;
        *lock(&self.last_failure) = None;
        Ok(answer)
    }
}

async fn within<T>(timeout: Duration, query: impl Future<Output = Result<T>>) -> Result<T> {
    let no_answer = |_| Problem::new("the database does not answer").hint("try again").transient();
    tokio::time::timeout(timeout, query).await.map_err(no_answer)?
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_failure_shortens_the_wait_until_the_database_answers_or_some_seconds_pass() {
        let health = DatabaseHealth::default();
        assert_eq!(health.timeout(), TIMEOUT);
        assert!(health.query_briefly::<()>(ready(Err(Problem::new("refused")))).await.is_err());
        let failed = Instant::now();
        assert_eq!(health.timeout(), TIMEOUT_WHILE_DOWN);

        assert!(health.query_briefly::<()>(pending()).await.is_err());
        assert!(failed.elapsed() < TIMEOUT);
        assert!(!health.is_down_at(failed + FAILURE_MEMORY), "a brief attempt must not extend the memory");

        assert!(health.query_briefly(ready(Ok(()))).await.is_ok());
        assert_eq!(health.timeout(), TIMEOUT);
    }
}
