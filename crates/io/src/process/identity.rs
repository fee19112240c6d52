//! Tells whether a process that left its name somewhere still runs.

use rustix::process::Pid;

/// Tells this boot and PID namespace from all others.
fn machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}/{}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// A name by which another process on this machine can tell whether this one still runs.
pub fn this_process() -> String {
    format!("{}/{}", machine().unwrap_or_default(), std::process::id())
}

/// The id in such a name; `None` if it is from another machine.
pub fn local(process: &str) -> Option<Pid> {
    let (place, id) = process.rsplit_once('/')?;
    Pid::from_raw(id.parse().ok().filter(|id| *id > 0)?).filter(|_| machine().is_some_and(|machine| machine == place))
}

/// A zombie, which has ended but has not been waited for, does not count.
pub fn is_running(process: Pid) -> bool {
    let state = std::fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero())).unwrap_or_default();
    let is_zombie = state.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('Z'));
    !is_zombie && rustix::process::test_kill_process(process) != Err(rustix::io::Errno::SRCH)
}
