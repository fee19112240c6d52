//! Retries requests while a server restarts. The server resumes its runs, so a command that follows one must go on too.

use std::time::{Duration, Instant};

use towpath_core::problem::Problem;

const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Asks again while the failure is transient.
pub async fn while_transient<T>(request: impl AsyncFn() -> Result<T, Vec<Problem>>) -> Result<T, Vec<Problem>> {
    let started = Instant::now();
    loop {
        match request().await {
            Err(problems)
                if problems.iter().all(|problem| problem.is_transient) && started.elapsed() < RETRY_TIMEOUT =>
            {
                tokio::time::sleep(RETRY_INTERVAL).await
            }
            answer => return answer,
        }
    }
}
