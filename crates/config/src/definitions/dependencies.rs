//! Finds what each dependency of a command names among a stage's definitions, and checks that nothing waits for itself.

use std::collections::{BTreeMap, BTreeSet};

use super::stage_definitions::DefinitionIndex;
use super::{Command, Container, Definition};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, suggest};
use towpath_start::workflow::Dependency;

/// A definition's name, and that of one of its containers or `single` commands.
type Member<'a> = (&'a str, &'a str);

struct Resolver<'a> {
    /// These are one service's definitions. They take the place of whichever version of them the index has.
    own: &'a [Definition],
    index: &'a DefinitionIndex,
    aliases: &'a BTreeMap<String, String>,
}

pub fn resolve(
    own: &mut [Definition],
    index: &DefinitionIndex,
    aliases: &BTreeMap<String, String>,
) -> Result<(), Vec<Problem>> {
    let resolver = Resolver { own, index, aliases };
    let mut found = Vec::new();
    let mut problems = Vec::new();
    for definition in resolver.own {
        for command in definition.containers.iter().flat_map(Container::commands) {
            let mut dependencies = Vec::new();
            for (name, line) in command.dependencies.iter().zip(&command.dependency_lines) {
                match resolver.find(definition, name) {
                    Ok(dependency) => dependencies.push(dependency),
                    Err(problem) => problems.push(problem.at(definition.place(*line))),
                }
            }
            found.push(dependencies);
            if problems.len() >= 50 {
                return Err(problems);
            }
        }
    }
    problems.extend(resolver.cycle());
    if !problems.is_empty() {
        return Err(problems);
    }
    let commands = own.iter_mut().flat_map(|definition| &mut definition.containers).flat_map(|one| one.commands_mut());
    for (command, dependencies) in commands.zip(found) {
        command.waits_for = dependencies;
    }
    Ok(())
}

impl<'a> Resolver<'a> {
    fn definition(&self, name: &str) -> Option<&'a Definition> {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        let is_replaced = |known: &Definition| self.own.iter().any(|own| own.service == known.service);
        let others = || self.index.definitions.get(name).filter(|known| !is_replaced(known));
        self.own.iter().find(|own| own.name == name).or_else(others)
    }

    /// Resolves a dependency as it is written. It tries a member of the same definition, then a whole definition, and
    /// then a member of any definition.
    fn find(&self, from: &'a Definition, written: &str) -> Result<Dependency> {
        let (name, is_local) = written.strip_suffix(":local").map_or((written, false), |name| (name, true));
        let whole = |definition: &Definition| Dependency {
            namespace: definition.namespace.clone(),
            service: definition.name.clone(),
            is_local,
            ..Dependency::default()
        };
        let member = |definition: &Definition, name: &str| {
            let (_, is_job) = definition.members().find(|(member, _)| *member == name)?;
            let name = Some(name.to_owned());
            if is_job {
                Some(Dependency { job: name, is_local: false, ..whole(definition) })
            } else {
                Some(Dependency { container: name, ..whole(definition) })
            }
        };
        let nearest = match name.split_once('/') {
            Some((service, name)) => self.definition(service).and_then(|definition| member(definition, name)),
            None => member(from, name).or_else(|| self.definition(name).map(whole)),
        };
        if let Some(dependency) = nearest {
            return Ok(dependency);
        }
        let holders = self.index.members.get(name).into_iter().flatten().filter_map(|holder| self.definition(holder));
        let mut found: Vec<Dependency> = self.own.iter().chain(holders).filter_map(|one| member(one, name)).collect();
        found.sort();
        found.dedup();
        match found.as_slice() {
            [one] => Ok(one.clone()),
            [] => Err(Problem::new(format!("unknown dependency `{written:.100}`")).hint(self.hint(from, name))),
            several => {
                let names: Vec<String> = several.iter().map(|one| format!("{}/{name}", one.service)).collect();
                Err(Problem::new(format!("several definitions have a `{name}`"))
                    .hint(format!("write one of: {}", list(&names, 6))))
            }
        }
    }

    fn hint(&self, from: &Definition, name: &str) -> String {
        if self.index.without_definitions.contains(name) {
            return format!(
                "service {name} has no definitions: remove it here, and add it to `dependsOn` in {}'s metadata.yaml",
                from.service
            );
        }
        let broken: Vec<_> = self.index.broken.iter().filter(|service| **service != from.service).collect();
        let mut known: Vec<&str> =
            self.index.definitions.keys().chain(self.index.members.keys()).map(String::as_str).collect();
        known.extend(self.own.iter().flat_map(Definition::members).map(|(name, _)| name));
        known.sort_unstable();
        known.dedup();
        if broken.is_empty() {
            suggest(name, known, "definitions, containers and `single` commands")
        } else {
            format!("check its spelling, or first mend the definitions of {}", list(&broken, 4))
        }
    }

    /// Returns what must be ready or done before this member can be, each with the line that says so.
    fn awaited(&self, (service, name): Member) -> Vec<(Member<'a>, u32)> {
        let Some(definition) = self.definition(service) else { return Vec::new() };
        let mut awaited = Vec::new();
        let mut commands: Vec<&Command> = Vec::new();
        let own = |member: &'a String, line| ((definition.name.as_str(), member.as_str()), line);
        for container in &definition.containers {
            if container.name == name {
                commands.extend(container.own_commands());
                awaited.extend(container.pre.iter().filter(|pre| pre.is_single()).map(|pre| own(&pre.name, pre.line)));
            }
            commands.extend(container.singles().filter(|single| single.name == name));
            let post = container.post.iter().filter(|post| post.is_single() && post.name == name);
            awaited.extend(post.map(|post| own(&container.name, post.line)));
        }
        for (written, line) in commands.iter().flat_map(|one| one.dependencies.iter().zip(&one.dependency_lines)) {
            let Ok(dependency) = self.find(definition, written) else { continue };
            let Some(other) = self.definition(&dependency.service) else { continue };
            let named = dependency.job.or(dependency.container);
            let members =
                other.members().filter(|(name, is_job)| named.as_ref().map_or(!is_job, |named| named == name));
            awaited.extend(members.map(|(name, _)| ((other.name.as_str(), name), *line)));
        }
        awaited
    }

    /// Looks for a cycle through this service's definitions. The search keeps its own stack, since chains may be long.
    fn cycle(&self) -> Option<Problem> {
        let mut seen = BTreeSet::new();
        for start in self.own.iter().flat_map(|own| own.members().map(|(name, _)| (own.name.as_str(), name))) {
            if !seen.insert(start) {
                continue;
            }
            // Each entry is a member, the dependencies that are still to try, and the line of the one being followed.
            let mut path = vec![(start, self.awaited(start), 0)];
            while let Some((_, awaited, taken)) = path.last_mut() {
                let Some((next, line)) = awaited.pop() else {
                    path.pop();
                    continue;
                };
                *taken = line;
                if seen.insert(next) {
                    path.push((next, self.awaited(next), 0));
                } else if let Some(depth) = path.iter().position(|(member, ..)| *member == next)
                    && let Some(problem) = self.describe(path[depth..].iter().map(|step| (step.0, step.2)).collect())
                {
                    return Some(problem);
                }
            }
        }
        None
    }

    fn describe(&self, cycle: Vec<(Member, u32)>) -> Option<Problem> {
        let own =
            |((service, _), line): &(Member, u32)| Some((self.own.iter().find(|own| own.name == *service)?, *line));
        let (definition, line) = cycle.iter().find_map(own)?;
        let show = |((service, name), _): &(Member, u32)| {
            if service == name { (*name).to_owned() } else { format!("{service}/{name}") }
        };
        let names: Vec<String> = cycle.iter().chain(cycle.first()).take(12).map(show).collect();
        let problem = Problem::new(format!("these wait for each other: {}", names.join(" -> ")));
        Some(problem.at(definition.place(line)).hint("remove one of the dependencies"))
    }
}
