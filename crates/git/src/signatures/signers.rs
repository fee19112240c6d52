//! The keys that may sign, from a file in the format of Git's `gpg.ssh.allowedSignersFile`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{Local, NaiveDateTime};

use super::ssh::{self, KEY_TYPES, NAMESPACE};
use super::wire::Reader;
use towpath_core::problem::{Location, Problem, Result};

#[derive(PartialEq)]
pub struct Signers(Vec<Signer>);

#[derive(Default, PartialEq)]
struct Signer {
    /// These are the names before the key, without those that are patterns.
    names: Vec<String>,
    key: Vec<u8>,
    valid_after: Option<i64>,
    valid_before: Option<i64>,
}

impl Signers {
    pub fn parse(path: &str, text: &str) -> Result<Self> {
        let mut signers = Vec::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') {
                let place = Location { line: Some(number), ..Location::file(path) };
                signers.extend(Signer::parse(line).map_err(|problem| problem.at(place))?);
            }
        }
        let none = Problem::new("it lists no key for Git").in_file(path).hint("add a line `NAME ssh-ed25519 AAAA…`");
        if signers.is_empty() { Err(none) } else { Ok(Self(signers)) }
    }

    /// The error says what is wrong, in words that follow the name of what was signed at `time`.
    pub fn check(&self, signature: Option<&[u8]>, content: &[u8], time: i64) -> Result<(), String> {
        self.identify(signature, content, time).map(drop)
    }

    /// Checks the signature, and returns the names that the file gives its key.
    pub fn identify(&self, signature: Option<&[u8]>, content: &[u8], time: i64) -> Result<Vec<String>, String> {
        let signature = String::from_utf8_lossy(signature.ok_or("is not signed")?);
        if !signature.starts_with("-----BEGIN SSH") {
            return Err("is signed, but not with an SSH key".to_owned());
        }
        let key = ssh::signer(&signature, content).ok_or("has a signature that does not hold")?;
        let mut listed = self.0.iter().filter(|signer| signer.key == key).peekable();
        let why = if listed.peek().is_some() { "is not valid at that date" } else { "is not an allowed signer" };
        let is_valid = |signer: &&Signer| {
            signer.valid_after.is_none_or(|start| start <= time) && signer.valid_before.is_none_or(|end| time <= end)
        };
        let valid: Vec<&Signer> = listed.filter(is_valid).collect();
        if valid.is_empty() {
            return Err(format!("is signed by the key {}, which {why}", ssh::fingerprint(&key)));
        }
        Ok(valid.iter().flat_map(|signer| signer.names.clone()).collect())
    }
}

impl Signer {
    /// Parses one line, or returns `None` for a key that is not listed for Git. No error quotes the line, which may be
    /// part of a private key.
    fn parse(line: &str) -> Result<Option<Self>> {
        let words = split_outside_quotes(line, char::is_whitespace);
        let listed = |(index, pair): (usize, &[&str])| {
            let key = STANDARD.decode(pair[1]).ok()?;
            (KEY_TYPES.contains(&pair[0]) && Reader(&key).string()? == pair[0].as_bytes()).then_some((index, key))
        };
        let (index, key) = words.windows(2).enumerate().take(3).find_map(listed).ok_or_else(|| {
            Problem::new("this line holds no public key of a type that Towpath checks")
                .hint("write a name and the content of a .pub file: Ed25519, ECDSA P-256 or P-384, or RSA")
        })?;
        let mut signer = Self { key, ..Self::default() };
        let mut is_for_git = true;
        if index > 0 {
            let names = words[0].trim_matches('"').split(',').filter(|name| !name.contains(['*', '?', '!']));
            signer.names = names.map(str::to_owned).collect();
        }
        for option in split_outside_quotes(if index == 2 { words[1] } else { "" }, |c| c == ',') {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = value.trim_matches('"');
            match name.to_lowercase().as_str() {
                "namespaces" => is_for_git = names_git(value),
                "valid-after" => signer.valid_after = Some(time(value)?),
                "valid-before" => signer.valid_before = Some(time(value)?),
                _ => {
                    return Err(Problem::new(format!("Towpath does not take the option `{name:.30}`"))
                        .hint("list each key itself; the options are namespaces, valid-after and valid-before"));
                }
            }
        }
        Ok(is_for_git.then_some(signer))
    }
}

fn split_outside_quotes(text: &str, separates: fn(char) -> bool) -> Vec<&str> {
    let mut is_quoted = false;
    let parts = text.split(|c| {
        is_quoted ^= c == '"';
        !is_quoted && separates(c)
    });
    parts.filter(|part| !part.is_empty()).collect()
}

fn names_git(patterns: &str) -> bool {
    let is_refused = patterns.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(matches_git);
    !is_refused && patterns.split(',').any(matches_git)
}

/// Returns whether a pattern, with `*` and `?` as wildcards, matches Git's signature namespace.
fn matches_git(pattern: &str) -> bool {
    let name = NAMESPACE.as_bytes();
    let advance = |reached: Vec<usize>, wanted: u8| match (wanted, reached.first()) {
        (b'*', Some(first)) => (*first..=name.len()).collect(),
        _ => {
            let fits = |at: &usize| name.get(*at).is_some_and(|found| wanted == b'?' || wanted == *found);
            reached.into_iter().filter(fits).map(|at| at + 1).collect()
        }
    };
    pattern.bytes().fold(vec![0], advance).contains(&name.len())
}

fn time(text: &str) -> Result<i64> {
    let digits = text.trim_end_matches(['Z', 'z']);
    let read = || {
        let whole = [8, 12, 14].contains(&digits.len()).then(|| format!("{digits:0<14}"))?;
        let time = NaiveDateTime::parse_from_str(&whole, "%Y%m%d%H%M%S").ok()?;
        let is_utc = digits != text;
        if is_utc {
            Some(time.and_utc().timestamp())
        } else {
            Some(time.and_local_timezone(Local).earliest()?.timestamp())
        }
    };
    read().ok_or_else(|| Problem::new(format!("`{text:.30}` is not a time")).hint("write it like 20270131Z"))
}
