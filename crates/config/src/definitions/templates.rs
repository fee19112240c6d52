//! Finds what one service's templates read, and points their errors at the repository.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::{Error, ErrorKind};
use serde_json::{Map, Value};

use super::Component;
use super::parameters::{Parameters, Secret, SharedParameters};
use crate::SourceFile;
use towpath_core::problem::{Location, Problem, Result};
use towpath_start::address::Addresses;
use towpath_start::mentions::Mentions;
use towpath_start::templates::{Library, MACROS, MAX_STEPS, innermost};

/// A ConfigMap can hold no more than this.
pub const MAX_BYTES: usize = 1 << 20;
const MAX_TAG_BYTES: usize = 32 << 10;
/// This limits all the config files of one service together.
const MAX_STEPS_PER_SERVICE: u64 = 20 * MAX_STEPS;
/// This prefix sets a definition's path apart from the names of templates.
pub const DEFINITIONS: &str = "/definitions/";

pub struct Templates<'a> {
    pub parameters: Parameters<'a>,
    pub own: &'a Component,
    steps: Cell<u64>,
}

/// All that some templates need in order to be rendered, and nothing else.
#[derive(Default)]
pub struct TemplateInputs {
    pub library: Arc<Library>,
    pub values: Map<String, Value>,
    pub secrets: BTreeMap<String, Secret>,
    pub addresses: Option<Addresses>,
    pub names: BTreeSet<String>,
}

impl<'a> Templates<'a> {
    pub fn new(own: &'a Component, shared: &'a SharedParameters) -> Self {
        Self { parameters: Parameters { own, shared }, own, steps: Cell::new(0) }
    }

    pub fn spend(&self, steps: u64) {
        self.steps.set(self.steps.get() + steps);
    }

    pub fn check_step_budget(&self) -> Result<()> {
        if self.steps.get() <= MAX_STEPS_PER_SERVICE {
            return Ok(());
        }
        let message = format!("the service's files together take more than the limit of {MAX_STEPS_PER_SERVICE} steps");
        Err(Problem::new(message).in_file(&self.own.origin).hint("make their loops shorter, or split the service"))
    }

    fn file(&self, name: &str) -> Option<&SourceFile> {
        match (name.strip_prefix(MACROS), name.strip_prefix(DEFINITIONS)) {
            (Some(name), _) => {
                let nearest_first = [&self.own.macros, &self.own.exports, &self.parameters.shared.exports];
                nearest_first.into_iter().find_map(|files| files.get(name))
            }
            (_, Some(path)) => self.own.definitions.iter().find(|file| file.path == path),
            _ => self.own.templates.get(name),
        }
    }

    /// Collects what these templates read, together with the macros that they use and the templates that they include.
    pub fn inputs_of(&self, mut pending: Vec<String>) -> Result<TemplateInputs> {
        let mut library = Library::default();
        let mut paths = BTreeSet::new();
        let mut names = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if library.text(&name).is_some() {
                continue;
            }
            let Some(source) = self.file(&name) else { continue };
            if source.blob.bytes.len() > MAX_BYTES {
                let problem = Problem::new("this template is over the limit of 1 MiB");
                return Err(problem.in_file(&source.path).hint("put what is large into the image"));
            }
            self.spend(source.blob.bytes.len() as u64 / 8);
            self.check_step_budget()?;
            let file = source.text()?;
            let mentions = Mentions::of(file.text());
            let (tag_bytes, tag_line) = mentions.longest_tag;
            if tag_bytes > MAX_TAG_BYTES {
                let problem = Problem::new("this tag is over the limit of 32 KiB").at(file.line(tag_line));
                return Err(problem.hint("close it, or move its data into a parameter"));
            }
            if ["include", "import", "extends"].iter().any(|tag| mentions.names.contains(*tag)) {
                pending.extend(mentions.texts);
            }
            pending.extend(mentions.names.iter().map(|name| format!("{MACROS}{name}")));
            paths.extend(mentions.paths);
            names.extend(mentions.names);
            match name.strip_prefix(MACROS) {
                Some(name) => library.macros.insert(name.to_owned(), file.text().into()),
                None => library.templates.insert(name, file.text().into()),
            };
        }
        let (values, secrets) = self.parameters.select(&paths)?;
        let addresses = names.contains("address").then(|| self.parameters.addresses());
        Ok(TemplateInputs { library: Arc::new(library), values, secrets, addresses, names })
    }

    /// Describes an error of the template engine. `outermost` is the template that was being rendered. The error's
    /// detail may quote a value, so `may_quote` must be false if real secrets were used.
    pub fn problem(&self, error: &Error, outermost: &str, may_quote: bool) -> Problem {
        let error = innermost(error);
        let detail = match error.detail() {
            Some(detail) if may_quote => format!(": {detail:.300}"),
            _ => String::new(),
        };
        let problem = match error.kind() {
            ErrorKind::UndefinedError => {
                let written = error.template_source().zip(error.range()).and_then(|(source, range)| source.get(range));
                let named = error.detail().and_then(|detail| detail.split('`').nth(1));
                let name = named.or(written).unwrap_or("").trim();
                Problem::new(format!("undefined parameter `{name:.100}`")).hint(self.parameters.suggest(name))
            }
            ErrorKind::OutOfFuel => {
                Problem::new(format!("this template takes more than the limit of {MAX_STEPS} steps"))
                    .hint("make its loops shorter, or its output smaller")
            }
            kind => Problem::new(format!("{kind}{detail}")).hint("mend the template, or the parameters that it reads"),
        };
        problem.at(self.place(error.name().unwrap_or(outermost), error.line()))
    }

    pub fn place(&self, name: &str, line: Option<usize>) -> Location {
        let Some(source) = self.file(name) else { return Location::file(&self.own.origin) };
        match (source.text(), line) {
            (Ok(file), Some(line)) => file.line(line as u32),
            _ => Location::file(&source.path),
        }
    }
}

/// Runs `work` on a thread with a very large stack. A template can nest a value once in each of its steps, and the
/// engine prints and frees that value by recursion. An overflow would end the process. Only the part of the stack that
/// is used takes memory.
pub fn run_with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(1 << 30).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| {
            Problem::new(format!("cannot start a thread for templates: {error}"))
                .hint("raise this process's limits on threads and virtual memory")
        })?;
        thread.join().map_err(|_| Problem::new("the template engine failed").hint("report this, with the templates"))
    })
}

pub fn check_output_size(output: &str) -> Result<()> {
    if output.len() > MAX_BYTES {
        let problem = Problem::new("this template's output is over the limit of 1 MiB");
        return Err(problem.hint("put what is large into the image"));
    }
    Ok(())
}
