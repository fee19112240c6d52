//! A server that restarts goes on with its runs, so a command that follows one outlasts that.

use std::time::{Duration, Instant};

use towpath_core::problem::Problem;

const LONGEST: Duration = Duration::from_secs(120);
const ASK_EVERY: Duration = Duration::from_millis(250);

/// Asks again while the failure is transient.
pub async fn outlast<T>(ask: impl AsyncFn() -> Result<T, Vec<Problem>>) -> Result<T, Vec<Problem>> {
    let started = Instant::now();
    loop {
        match ask().await {
            Err(problems) if problems.iter().all(|problem| problem.is_transient) && started.elapsed() < LONGEST => {
                tokio::time::sleep(ASK_EVERY).await
            }
            answer => return answer,
        }
    }
}
