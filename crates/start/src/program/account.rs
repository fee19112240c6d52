//! Looks up the image's users, and runs a program as one of them. It reads `/etc/passwd` and `/etc/group` itself, since
//! a static program cannot load the image's name services.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SigSet;
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};

use super::{Result, log};

#[derive(Debug, PartialEq)]
pub struct Account {
    pub user: u32,
    pub group: u32,
    name: String,
    home: String,
    groups: Vec<u32>,
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}

impl Account {
    /// Looks up `USER` or `USER:GROUP`, where each is a name or a number.
    pub fn find(wanted: &str) -> Result<Self> {
        let [users, groups] =
            ["/etc/passwd", "/etc/group"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
        Self::among(wanted, &users, &groups)
    }

    fn among(wanted: &str, users: &str, groups: &str) -> Result<Self> {
        let (user, group) = wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let number = |text: &str, what: &str| {
            text.parse::<u32>().map_err(|_| format!("the image has no {what} `{text}`; add it, or give a number"))
        };
        let row = rows(users).find(|row| row[0] == user || row[2] == user);
        let field = |index: usize| row.as_ref().and_then(|row| row.get(index).copied());
        let name = field(0).unwrap_or(user);
        let group = match group {
            Some(group) => rows(groups).find(|row| row[0] == group).map_or(group, |row| row[2]),
            None => field(3).unwrap_or(user),
        };
        let user = number(field(2).unwrap_or(user), "user")?;
        let group = number(group, "group")?;
        let joined = rows(groups).filter(|row| row[3].split(',').any(|member| member == name));
        let groups = joined.filter_map(|row| row[2].parse().ok()).chain([group]).collect();
        Ok(Self { user, group, name: name.to_owned(), home: field(5).unwrap_or("/").to_owned(), groups })
    }

    fn switch_to(&self, command: &mut Command) -> Result<()> {
        command.env("HOME", &self.home).env("USER", &self.name).env("LOGNAME", &self.name);
        if !Uid::effective().is_root() && Uid::effective().as_raw() == self.user {
            return Ok(());
        }
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
        setgroups(&groups).and_then(|()| setgid(self.group.into())).and_then(|()| setuid(self.user.into())).map_err(
            |error| format!("cannot become user {}: {error}; start the image as root, or leave `user` out", self.name),
        )
    }
}

/// Replaces this process with the program, as `user` unless that is empty. It returns only on failure, with the exit
/// code that a shell would give.
pub fn become_program(user: &str, program: &OsString, arguments: &[OsString]) -> u8 {
    let mut command = Command::new(program);
    command.args(arguments);
    let switched =
        if user.is_empty() { Ok(()) } else { Account::find(user).and_then(|user| user.switch_to(&mut command)) };
    // The parent blocks signals in order to wait for them. Without this, they would stay blocked in the program.
    if let Err(error) = switched.and_then(|()| SigSet::empty().thread_set_mask().map_err(|error| error.to_string())) {
        log(error);
        return 126;
    }
    let error = command.exec();
    log(format_args!("cannot run {}: {error}; check that the image has it", program.display()));
    if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_a_name_or_a_number_and_brings_its_groups() {
        let find = |wanted| Account::among(wanted, "app:x:100:101::/srv:/bin/sh\n", "app:x:101:\ndisk:x:6:other,app\n");
        let app = Account { user: 100, group: 101, name: "app".into(), home: "/srv".into(), groups: vec![6, 101] };
        assert_eq!(find("app").unwrap(), app);
        assert_eq!(find("100").unwrap(), app);
        assert_eq!(find("app:disk").unwrap().group, 6);
        assert_eq!(find("7").map(|found| (found.user, found.group, found.groups)), Ok((7, 7, vec![7])));
        assert!(find("ghost").unwrap_err().contains("no user `ghost`"));
        assert!(find("app:ghosts").unwrap_err().contains("no group `ghosts`"));
    }
}
