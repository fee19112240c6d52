//! Turns a workflow's command into a program and its arguments, with the secrets filled in.

use std::path::Path;

use super::{Result, files};
use crate::workflow::{CommandLine, with_secrets};

pub const SHELL: &str = "/bin/sh";

pub fn words(line: &CommandLine, config: &Path) -> Result<Vec<String>> {
    let unfilled = match line {
        CommandLine::Words(words) => words.clone(),
        CommandLine::Script(script) => of_script(script, Path::new(SHELL).exists())?,
    };
    unfilled.iter().map(|word| with_secrets(word, |key| files::read(config, key))).collect()
}

fn of_script(script: &str, has_shell: bool) -> Result<Vec<String>> {
    let without_secrets = with_secrets(script, |_| Ok::<_, String>(String::new()))?;
    if has_shell {
        return Ok([SHELL, "-c", script].map(str::to_owned).into());
    }
    if without_secrets.trim().contains(|letter| "|&;<>()$`\\\"'*?~#\n".contains(letter)) {
        return Err(format!("the command needs a shell, and the image has no {SHELL}; write it as a list of words"));
    }
    Ok(script.split_whitespace().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_shell_plain_words_run_and_nothing_else_does() {
        assert_eq!(of_script("app --key=((secret.key))\n", false).unwrap(), ["app", "--key=((secret.key))"]);
        assert!(of_script("app > log", false).unwrap_err().contains("needs a shell"));
        assert_eq!(of_script("app > log", true).unwrap(), [SHELL, "-c", "app > log"]);
    }
}
