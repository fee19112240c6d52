//! Gives freed memory back to the system. By itself, glibc keeps a server as large as its busiest moment.
#![allow(unsafe_code)]

use std::time::Duration;

use towpath_io::threads::blocking;

const EVERY: Duration = Duration::from_secs(20);

pub async fn keep_giving_back() {
    loop {
        tokio::time::sleep(EVERY).await;
        let _ = blocking(give_back).await;
    }
}

fn give_back() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only free pages.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
