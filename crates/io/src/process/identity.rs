//! Names processes, so that one process can tell whether another, such as the holder of a Lease, still runs.

use rustix::process::Pid;

/// Returns a text that is unique to this boot and PID namespace.
fn machine_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}/{}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// Returns a name by which another process on this machine can tell whether this process still runs.
pub fn this_process() -> String {
    format!("{}/{}", machine_id().unwrap_or_default(), std::process::id())
}

/// Returns the PID in a name that `this_process` made, or `None` if the name is from another machine.
pub fn local(process: &str) -> Option<Pid> {
    let (its_machine, id) = process.rsplit_once('/')?;
    let pid = Pid::from_raw(id.parse().ok().filter(|id| *id > 0)?)?;
    if machine_id()? == its_machine { Some(pid) } else { None }
}

/// Returns whether the process runs. A zombie, which has ended but has not been waited for, does not count.
pub fn is_running(process: Pid) -> bool {
    let state = std::fs::read_to_string(format!("/proc/{}/stat", process.as_raw_nonzero())).unwrap_or_default();
    let is_zombie = state.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('Z'));
    !is_zombie && rustix::process::test_kill_process(process) != Err(rustix::io::Errno::SRCH)
}
