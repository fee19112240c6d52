use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// A finished command.
#[derive(Debug)]
pub struct Run {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command, input: &str) -> Run {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let words = std::iter::once(command.get_program()).chain(command.get_args()).map(|word| word.to_string_lossy());
    Run {
        command: words.collect::<Vec<_>>().join(" "),
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Run {
    pub fn all(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    fn check(self, holds: bool, expected: &str) -> Self {
        assert!(
            holds,
            "expected `{}` to {expected}; it exited with {:?}:\n{:.6000}",
            self.command,
            self.code,
            self.all()
        );
        self
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let holds = self.code == Some(code);
        self.check(holds, &format!("exit with {code}"))
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        self.exits(1)
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let holds = self.all().contains(text);
        self.check(holds, &format!("say {text:?}"))
    }

    #[track_caller]
    pub fn omits(self, text: &str) -> Self {
        let holds = !self.all().contains(text);
        self.check(holds, &format!("omit {text:?}"))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The id of the one hold whose reason has these words.
    #[track_caller]
    pub fn hold(&self, reason: &str) -> String {
        let holds = self.stdout.lines().filter_map(|line| line.strip_prefix("Hold ")?.split_once(": "));
        let ids: Vec<&str> = holds.filter(|(_, said)| said.contains(reason)).map(|(id, _)| id).collect();
        assert_eq!(ids.len(), 1, "expected one hold about {reason:?}:\n{}", self.all());
        ids[0].to_owned()
    }
}
