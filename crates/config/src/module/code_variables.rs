//! Finds the variables of a module that decide what a plan executes, what it reads, or where it sends its credentials.
//!
//! Those are the ones that reach a module's source, the `terraform` block, a provider block, the path of a file that a
//! function reads, or one of `SENSITIVE_DATA_SOURCES`. They may get there through locals, other resources, or the
//! arguments of a module.

use std::collections::{BTreeMap, BTreeSet};

use super::file_paths::references_in_paths;
use super::hcl::{Body, Item};
use super::{Module, is_code};
use crate::view::{join, parent};

/// During a plan, these run a program, or read whichever state, URL or file their arguments name.
const SENSITIVE_DATA_SOURCES: [&str; 5] =
    ["external", "terraform_remote_state", "http", "local_file", "local_sensitive_file"];

/// What one folder's files define. Every set holds references, as `Body::references` writes them.
#[derive(Default)]
struct Folder {
    /// These references directly decide what a plan executes or reads.
    sensitive: BTreeSet<String>,
    /// This holds what each local, resource, data source and module call refers to.
    definitions: BTreeMap<String, BTreeSet<String>>,
    /// This holds what each argument of a module call refers to, by the called folder and its variable.
    arguments: BTreeMap<(String, String), BTreeSet<String>>,
}

impl Folder {
    fn define(&mut self, name: String, body: &Body) {
        self.definitions.entry(name).or_default().extend(body.references());
    }

    fn add_block(&mut self, path: &str, Item { head, body }: &Item) {
        self.sensitive.extend(references_in_paths(body));
        match head.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["terraform"] | ["provider", _] => self.sensitive.extend(body.references()),
            ["data" | "ephemeral", kind, _] if SENSITIVE_DATA_SOURCES.contains(&kind) => {
                self.sensitive.extend(body.references());
            }
            ["data" | "ephemeral", _, _] => self.define(head.join("."), body),
            ["resource", kind, name] => self.define(format!("{kind}.{name}"), body),
            ["locals"] => {
                for local in body.items() {
                    self.define(format!("local.{}", local.head.join(".")), &local.body);
                }
            }
            ["module", name] => {
                self.define(format!("module.{name}"), body);
                self.add_call(path, body);
            }
            ["check", _] => {
                for block in body.blocks().iter().filter(|block| block.head.first().is_some_and(|kind| kind == "data"))
                {
                    self.add_block(path, block);
                }
            }
            _ => {}
        }
    }

    fn add_call(&mut self, path: &str, call: &Body) {
        let arguments = call.items();
        let named = |name: &str| arguments.iter().find(|argument| argument.head == [name]).map(|found| &found.body);
        let source = named("source").map(Body::text).unwrap_or_default();
        let source = source.trim_matches('"');
        let is_relative = (source.starts_with("./") || source.starts_with("../")) && !source.contains("${");
        let called = if is_relative { join(path, source).ok() } else { None };
        let Some(called) = called else {
            // Nothing here shows what a module from elsewhere does with its arguments.
            self.sensitive.extend(call.references());
            return;
        };
        let repeats: Vec<String> =
            ["for_each", "count"].into_iter().filter_map(named).flat_map(Body::references).collect();
        for argument in &arguments {
            let variable = format!("var.{}", argument.head.join("."));
            let references = self.arguments.entry((called.clone(), variable)).or_default();
            references.extend(argument.body.references());
            references.extend(repeats.iter().cloned());
        }
    }
}

impl Module {
    /// Returns the root module's variables whose values count as code.
    pub fn code_variables(&self) -> BTreeSet<String> {
        let mut folders: BTreeMap<&str, Folder> = BTreeMap::new();
        for file in self.files.iter().filter(|file| is_code(&file.path)) {
            let path = parent(&file.path);
            for block in Body::of_file(file).blocks() {
                folders.entry(path).or_default().add_block(path, &block);
            }
        }

        let mut pending: Vec<(&str, &String)> = Vec::new();
        for path in self.called_folders(&folders) {
            pending.extend(folders.get(path).into_iter().flat_map(|folder| &folder.sensitive).map(|name| (path, name)));
        }
        let mut reached = BTreeSet::new();
        while let Some((path, name)) = pending.pop() {
            if !reached.insert((path, name)) {
                continue;
            }
            let defined_by = folders.get(path).and_then(|folder| folder.definitions.get(name));
            pending.extend(defined_by.into_iter().flatten().map(|reference| (path, reference)));
            let variable = (path.to_owned(), name.clone());
            for (caller, folder) in &folders {
                pending.extend(
                    folder.arguments.get(&variable).into_iter().flatten().map(|reference| (*caller, reference)),
                );
            }
        }
        let in_root = reached.into_iter().filter(|(path, _)| *path == self.path);
        in_root.filter_map(|(_, name)| name.strip_prefix("var.")).map(str::to_owned).collect()
    }

    /// Returns the root module and the modules that it leads to. The files also include folders that nothing calls,
    /// such as examples.
    fn called_folders<'a>(&'a self, folders: &'a BTreeMap<&str, Folder>) -> BTreeSet<&'a str> {
        let mut called = BTreeSet::new();
        let mut pending = vec![self.path.as_str()];
        while let Some(path) = pending.pop() {
            if called.insert(path) {
                let calls = folders.get(path).into_iter().flat_map(|folder| folder.arguments.keys());
                pending.extend(calls.map(|(folder, _)| folder.as_str()));
            }
        }
        called
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SourceFile;

    fn found(files: &[(&str, &str)]) -> String {
        let files = files.iter().map(|(path, text)| SourceFile::new(*path, text)).collect();
        Module { path: "root".to_owned(), files }.code_variables().into_iter().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_variable_counts_wherever_it_decides_what_is_executed() {
        for (text, expected) in [
            (r#"resource "a" "b" { size = var.size }"#, ""),
            (r#"data "aws_ami" "b" { name = var.image }"#, ""),
            (r#"provider "aws" { region = var.region }"#, "region"),
            ("terraform {\n backend \"s3\" {\n key = \"${var.key}/state\"\n }\n}", "key"),
            (r#"module "m" { source = "git::https://example.com/m?ref=${var.ref}" }"#, "ref"),
            ("module \"m\" {\n source = \"example/vpc/aws\"\n cidr = var.cidr\n}", "cidr"),
            (r#"data "external" "e" { program = ["sh", var["script"]] }"#, "script"),
            ("check \"c\" {\n data \"external\" \"e\" { query = var.query }\n}", "query"),
            ("locals {\n a = local.b\n b = var.host\n c = var.size\n}\nprovider \"k\" { host = local.a }", "host"),
            ("data \"a\" \"b\" { name = var.cluster }\nprovider \"k\" { host = data.a.b.endpoint }", "cluster"),
        ] {
            assert_eq!(found(&[("root/main.tf", text)]), expected, "{text}");
        }
    }

    #[test]
    fn a_variable_counts_where_it_decides_which_state_url_or_file_is_read() {
        for (text, expected) in [
            (r#"data "terraform_remote_state" "o" { config = { path = var.state } }"#, "state"),
            (r#"data "http" "h" { url = var.url }"#, "url"),
            (r#"data "local_file" "f" { filename = var.path }"#, "path"),
            (r#"data "local_sensitive_file" "f" { filename = var.path }"#, "path"),
            (r#"resource "a" "b" { input = [file(var.path), var.size] }"#, "path"),
            (r#"output "o" { value = filebase64("${path.module}/a),${lower(var.name)}") }"#, "name"),
            (r#"resource "a" "b" { input = templatefile(var.template, { size = var.size }) }"#, "template"),
            (r#"resource "a" "b" { input = templatefile("init.tftpl", { size = var.size }) }"#, ""),
            ("locals {\n p = var.path\n text = file(local.p)\n n = var.size\n}", "path"),
            ("resource \"a\" \"b\" {\n for_each = var.paths\n input = file(each.value)\n}", "paths"),
            (r#"resource "a" "b" { input = [for p in var.paths : file(p)] }"#, "paths"),
        ] {
            assert_eq!(found(&[("root/main.tf", text)]), expected, "{text}");
        }
    }

    #[test]
    fn a_variable_is_followed_into_relative_modules_and_through_json() {
        let root = "module \"m\" {\n source = \"../inner\"\n command = var.script\n size = var.size\n}";
        let inner = r#"{"data": {"external": {"e": {"program": ["${var.command}"]}}}, "resource": {"a": {"b": {"n": "${var.size}"}}}}"#;
        assert_eq!(found(&[("root/main.tf", root), ("inner/main.tf.json", inner)]), "script");
    }
}
