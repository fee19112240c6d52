//! Gives freed memory back to the system. By itself, glibc keeps a server as large as its busiest moment.
#![allow(unsafe_code)]

use std::time::Duration;

use towpath_io::threads::blocking;

const TRIM_INTERVAL: Duration = Duration::from_secs(20);

pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        let _ = blocking(trim).await;
    }
}

fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes the allocator's own locks, and touches only free pages.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
