//! Finds what one service's templates read, and points their errors at the repository.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::{Error, ErrorKind};
use serde_json::{Map, Value};

use super::Component;
use super::parameters::{Parameters, Secret, Shared};
use crate::SourceFile;
use towpath_core::problem::{Location, Problem, Result};
use towpath_start::address::Addresses;
use towpath_start::mentions::Mentions;
use towpath_start::templates::{Library, MACROS, MAX_STEPS, innermost};

/// What a ConfigMap can hold.
pub const MAX_BYTES: usize = 1 << 20;
const LONGEST_TAG: usize = 32 << 10;
/// For all the config files of one service.
const MAX_STEPS_IN_ALL: u64 = 20 * MAX_STEPS;
/// Sets a definition's path apart from the names of templates.
pub const DEFINITIONS: &str = "/definitions/";

pub struct Templates<'a> {
    pub parameters: Parameters<'a>,
    pub own: &'a Component,
    steps: Cell<u64>,
}

/// All that some templates need in order to be rendered, and nothing else.
#[derive(Default)]
pub struct Reading {
    pub library: Arc<Library>,
    pub values: Map<String, Value>,
    pub secrets: BTreeMap<String, Secret>,
    pub addresses: Option<Addresses>,
    pub names: BTreeSet<String>,
}

impl<'a> Templates<'a> {
    pub fn new(own: &'a Component, shared: &'a Shared) -> Self {
        Self { parameters: Parameters { own, shared }, own, steps: Cell::new(0) }
    }

    pub fn spend(&self, steps: u64) {
        self.steps.set(self.steps.get() + steps);
    }

    pub fn within_budget(&self) -> Result<()> {
        (self.steps.get() <= MAX_STEPS_IN_ALL).then_some(()).ok_or_else(|| {
            Problem::new(format!("the service's files together take more than the limit of {MAX_STEPS_IN_ALL} steps"))
                .in_file(&self.own.origin)
                .hint("make their loops shorter, or split the service")
        })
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

    /// For these templates, with the macros that they use and the templates that they include.
    pub fn reading(&self, mut pending: Vec<String>) -> Result<Reading> {
        let (mut library, mut paths, mut names) = (Library::default(), BTreeSet::new(), BTreeSet::new());
        while let Some(name) = pending.pop() {
            let Some(source) = self.file(&name).filter(|_| library.text(&name).is_none()) else { continue };
            if source.blob.bytes.len() > MAX_BYTES {
                let problem = Problem::new("this template is over the limit of 1 MiB");
                return Err(problem.in_file(&source.path).hint("put what is large into the image"));
            }
            self.spend(source.blob.bytes.len() as u64 / 8);
            self.within_budget()?;
            let file = source.text()?;
            let mentions = Mentions::of(file.text());
            if mentions.longest_tag.0 > LONGEST_TAG {
                let problem =
                    Problem::new("this tag is over the limit of 32 KiB").at(file.line(mentions.longest_tag.1));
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
        Ok(Reading { library: Arc::new(library), values, secrets, addresses, names })
    }

    /// `outermost` is the template that was being rendered. A detail may quote a value, so a secret one rules it out.
    pub fn problem(&self, error: &Error, outermost: &str, may_quote: bool) -> Problem {
        let error = innermost(error);
        let detail = error.detail().filter(|_| may_quote).map(|detail| format!(": {detail:.300}")).unwrap_or_default();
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
        match source.text().ok().zip(line) {
            Some((file, line)) => file.line(line as u32),
            None => Location::file(&source.path),
        }
    }
}

/// A template can nest a value once in each of its steps, and the engine prints and frees it by recursion. An overflow
/// would end the process. Only the part of the stack that is used takes memory.
pub fn on_a_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(1 << 30).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| {
            Problem::new(format!("cannot start a thread for templates: {error}"))
                .hint("raise this process's limits on threads and virtual memory")
        })?;
        thread.join().map_err(|_| Problem::new("the template engine failed").hint("report this, with the templates"))
    })
}

pub fn within_limit(output: &str) -> Result<()> {
    (output.len() <= MAX_BYTES).then_some(()).ok_or_else(|| {
        Problem::new("this template's output is over the limit of 1 MiB").hint("put what is large into the image")
    })
}
