//! Looks through a chart, packed parts included, for what decides how it must be rendered.

use std::collections::BTreeSet;
use std::io::Read;

use super::capabilities::ApiChecks;
use super::clock;
use towpath_config::{Chart, SourceFile};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{Duplicates, File, Node};

/// Helm's own limit on an unpacked chart.
const MAX_UNPACKED_BYTES: u64 = 100 << 20;
const MAX_ARCHIVE_DEPTH: usize = 8;

const GENERATORS: [&str; 12] = [
    "randAlpha",
    "randAlphaNum",
    "randAscii",
    "randNumeric",
    "randBytes",
    "randInt",
    "uuidv4",
    "shuffle",
    "htpasswd",
    "bcrypt",
    "encryptAES",
    "genPrivateKey",
];

/// What a chart's text uses that affects how it must be rendered.
#[derive(Default)]
pub struct ChartFeatures {
    /// A template calls `lookup`.
    pub looks_up: bool,
    pub looked_up_kinds: BTreeSet<String>,
    pub api_checks: ApiChecks,
    pub reads_keptn_values: bool,
    /// A template calls a function that returns something random.
    pub generates: bool,
    /// One of its templates calls `now`.
    pub reads_clock: bool,
    /// Its values or other files call `now`, which counts if a template passes them to `tpl`.
    pub may_read_clock_through_tpl: bool,
    /// The number of bytes unpacked so far, over all nested archives.
    unpacked: u64,
}

/// Returns whether the chart might read `.Capabilities.APIVersions`, judged without downloading or unpacking anything.
pub fn may_test_apis(chart: &Chart) -> bool {
    chart.remotes().next().is_some()
        || chart.values.to_string().contains("APIVersions")
        || chart.files.iter().any(|file| file.path.ends_with(".tgz") || file.blob.contains("APIVersions"))
}

pub fn is_packed_chart(path: &str) -> bool {
    path.ends_with(".tgz") && (path.contains("charts/") || !path.contains('/'))
}

impl ChartFeatures {
    pub fn differs_in_each_render(&self) -> bool {
        self.generates || self.reads_clock || self.may_read_clock_through_tpl
    }

    pub fn of(files: &[SourceFile], values: &str) -> Result<Self> {
        let mut features = Self::default();
        features.read_template("values.yaml", values);
        for file in files {
            features.read(&file.path, &file.blob.bytes, 0)?;
        }
        Ok(features)
    }

    fn read(&mut self, path: &str, bytes: &[u8], depth: usize) -> Result<()> {
        if is_packed_chart(path) {
            return self.read_archive(path, bytes, depth);
        }
        if path.ends_with("values.schema.json") {
            check_schema(&File::new(path, bytes)?)?;
        }
        self.read_template(path, &String::from_utf8_lossy(bytes));
        Ok(())
    }

    fn read_archive(&mut self, path: &str, bytes: &[u8], depth: usize) -> Result<()> {
        let broken = |error| Problem::new(format!("cannot unpack {path}: {error}")).hint("replace the archive");
        let too_large = || {
            Problem::new(format!("{path} unpacks to more than the limit of 100 MiB, or nests too deep"))
                .hint("trim the chart")
        };
        let mut archive = tar::Archive::new(flate2::read::MultiGzDecoder::new(bytes).take(MAX_UNPACKED_BYTES));
        for entry in archive.entries().map_err(broken)? {
            let mut entry = entry.map_err(broken)?;
            self.unpacked = self.unpacked.saturating_add(entry.size()).saturating_add(512);
            if self.unpacked > MAX_UNPACKED_BYTES || depth > MAX_ARCHIVE_DEPTH {
                return Err(too_large());
            }
            let name = format!("{path}/{}", String::from_utf8_lossy(&entry.path_bytes()).replace('\\', "/"));
            let mut content = Vec::new();
            entry.read_to_end(&mut content).map_err(broken)?;
            self.read(&name, &content, depth + 1)?;
        }
        Ok(())
    }

    fn read_template(&mut self, path: &str, text: &str) {
        if !clock::calls_of_now(text).is_empty() {
            if clock::is_template(path) {
                self.reads_clock = true;
            } else {
                self.may_read_clock_through_tpl = true;
            }
        }
        self.api_checks.read_words(text);
        self.reads_keptn_values |= text.contains(".Values.keptn");
        let actions = text.split("{{").skip(1).map(|rest| rest.split("}}").next().unwrap_or(rest));
        for action in actions {
            self.api_checks.read_action(action);
            // A call reads `lookup "VERSION" "KIND" NAMESPACE NAME`.
            let kinds = action.split("lookup ").skip(1).filter_map(|call| call.split_whitespace().nth(1));
            self.looked_up_kinds.extend(kinds.map(|kind| kind.trim_matches('"').to_owned()));
            for word in action.split(|c: char| !c.is_ascii_alphanumeric()) {
                self.looks_up |= word == "lookup";
                self.generates |= GENERATORS.contains(&word)
                    || ["genCA", "genSelfSigned", "genSigned"].iter().any(|name| word.starts_with(name));
            }
        }
    }
}

/// Refuses a values schema that refers to a file, because Helm resolves references against the file system's root.
fn check_schema(file: &File) -> Result<()> {
    let documents = file.documents(Duplicates::LastWins)?;
    let is_web = |target: &str| ["https://", "http://"].iter().any(|start| target.starts_with(start));
    let has_web_base = documents.iter().any(|root| root.get("$id").and_then(Node::as_typed).is_some_and(is_web));
    let mut pending: Vec<&Node> = documents.iter().collect();
    while let Some(node) = pending.pop() {
        pending.extend(node.items());
        for (key, value) in node.entries() {
            pending.push(value);
            let Some(key) = key.as_typed() else { continue };
            let Some(target) = value.as_typed() else { continue };
            let is_reference = matches!(key, "$ref" | "$dynamicRef" | "$recursiveRef" | "$schema");
            let stays_off_disk = target.starts_with('#') || is_web(target) || (has_web_base && !target.contains(':'));
            if (is_reference && !stays_off_disk)
                || (matches!(key, "$id" | "id") && target.to_lowercase().starts_with("file:"))
            {
                let problem = Problem::new("this reference would make Helm read a file outside the repository");
                return Err(problem.at(file.locate(value)).hint("move the definition into this file, under `$defs`"));
            }
        }
    }
    Ok(())
}
