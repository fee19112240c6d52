//! Renders the config files of a role, and collects what they read. A role is one container or one `single` command.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::{Captured, Environment, Error};
use serde::Serialize;
use serde_json::{Value, json};

use super::templates::{MAX_BYTES, TemplateInputs, Templates, check_output_size};
use super::{Command, Container, Definition, Secret};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::MASK;
use towpath_start::templates::{Facts, Library, MAX_STEPS, environment};
use towpath_start::workflow::{File, Parameters, insert, placeholders};

#[derive(Serialize)]
pub struct Role {
    /// Each file comes with its text, in which secrets are masked and what only a Pod knows is named in angle brackets.
    pub files: Vec<(File, String)>,
    pub library: Library,
    pub parameters: Parameters,
    /// These are the secrets that the role's files, commands and variables use, by their keys.
    pub secrets: BTreeMap<String, Secret>,
}

pub fn of(definition: &Definition, templates: &Templates) -> Result<BTreeMap<String, Role>> {
    let mut roles = BTreeMap::new();
    for container in &definition.containers {
        let singles = container.singles().map(|single| (&single.name, vec![single], json!(container.env)));
        let own = (&container.name, container.own_commands().collect(), json!([container.env, container.probes]));
        for (name, commands, other_settings) in std::iter::once(own).chain(singles) {
            let role = RoleBuilder { definition, container, name, templates }.role(&commands, &other_settings);
            roles.insert(
                name.clone(),
                role.map_err(|problem| problem.or_at(|| definition.place(container.daemon.line)))?,
            );
        }
    }
    Ok(roles)
}

struct RoleBuilder<'a> {
    definition: &'a Definition,
    container: &'a Container,
    name: &'a str,
    templates: &'a Templates<'a>,
}

impl RoleBuilder<'_> {
    /// Builds the role that runs `commands`. Its `other_settings` may also hold placeholders for secrets.
    fn role(&self, commands: &[&Command], other_settings: &Value) -> Result<Role> {
        let keys: BTreeSet<&String> = commands.iter().flat_map(|command| &command.files).collect();
        let files = keys.into_iter().filter_map(|key| self.definition.files.get(key)).map(|file| File {
            template: file.content.clone(),
            path: file.path.clone(),
            perm: format!("{:0>4}", file.perm.as_deref().unwrap_or("644")),
            user: file.user.clone(),
        });
        let files: Vec<File> = files.collect();
        let inputs = self.templates.inputs_of(files.iter().map(|file| file.template.clone()).collect())?;
        let texts = self.render(&files, &inputs)?;

        let interfaces = if inputs.names.contains("network_topology") { self.interfaces() } else { None };
        let TemplateInputs { library, values, mut secrets, addresses, .. } = inputs;
        let lines: Vec<_> = commands.iter().map(|command| &command.command).collect();
        for key in placeholders(&json!([lines, files, other_settings]).to_string()) {
            let unknown = || Problem::new(format!("`{key}` is no secret parameter")).hint("write it as {{ name }}");
            let secret = self.definition.secret_parameters.get(&key).ok_or_else(unknown)?;
            secrets.insert(key, secret.clone());
        }
        let library = Arc::unwrap_or_clone(library);
        let parameters = Parameters { values, addresses, interfaces };
        Ok(Role { files: files.into_iter().zip(texts).collect(), library, parameters, secrets })
    }

    fn interfaces(&self) -> Option<[String; 2]> {
        let named = |name| self.templates.parameters.text(name).unwrap_or_else(|| "eth0".to_owned());
        self.definition.host_network.then(|| ["private_interface", "public_interface"].map(named))
    }

    /// Renders the files with masks for the secrets, so that nothing made from a secret can show. If there are secrets,
    /// it renders once more with the real values, only to find errors.
    fn render(&self, files: &[File], inputs: &TemplateInputs) -> Result<Vec<String>> {
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let environment = |is_masked| {
            self.environment(inputs, is_masked)
                .map_err(|error| Problem::new(error.to_string()).hint("report this, with the templates"))
        };
        let masked = environment(true)?;
        let real = if inputs.secrets.is_empty() { None } else { Some(environment(false)?) };
        let lacks_outputs = inputs.secrets.values().any(Secret::is_filled_later);

        let mut texts = Vec::new();
        let mut total_bytes = 0;
        for File { template, .. } in files {
            self.templates.check_step_budget()?;
            let with_masks = self.render_counting_steps(&masked, template);
            let with_secrets = real.as_ref().map(|real| self.render_counting_steps(real, template));
            let text = match (with_masks, with_secrets) {
                (Err(error), Some(Err(_)))
                    if lacks_outputs && error.kind() == minijinja::ErrorKind::InvalidOperation =>
                {
                    "(not shown: it computes with an output or an encrypted value)\n".to_owned()
                }
                (Err(error), None | Some(Err(_))) => return Err(self.templates.problem(&error, template, true)),
                (Ok(_), Some(Err(error))) if !lacks_outputs => {
                    return Err(self.templates.problem(&error, template, false));
                }
                (Err(_), Some(Ok(_))) => "(not shown: it computes with a secret)\n".to_owned(),
                (Ok(text), _) => text,
            };

            let in_template = |problem: Problem| problem.at(self.templates.place(template, None));
            check_output_size(&text).map_err(in_template)?;
            total_bytes += text.len();
            if total_bytes > MAX_BYTES {
                let problem = Problem::new(format!("the files of {} are together over the limit of 1 MiB", self.name));
                return Err(in_template(problem.hint("put what is large into the image")));
            }
            texts.push(text);
        }
        Ok(texts)
    }

    fn render_counting_steps(&self, jinja: &Environment, template: &str) -> Result<String, Error> {
        let rendered = jinja.get_template(template).and_then(|template| template.render_captured(()));
        let steps = rendered.as_ref().ok().and_then(|rendered| rendered.state().fuel_levels());
        // A render that fails does not say how far it got, so it counts as the most that it could have taken.
        self.templates.spend(steps.map_or(MAX_STEPS, |(spent, _)| spent));
        rendered.map(Captured::into_output)
    }

    fn environment(&self, inputs: &TemplateInputs, is_masked: bool) -> Result<Environment<'static>, Error> {
        let mut values = inputs.values.clone();
        for Secret { path, value, .. } in inputs.secrets.values() {
            insert(&mut values, path, if is_masked { masked(value) } else { value.clone() });
        }
        let interfaces = self.interfaces().unwrap_or_else(|| ["eth0", "eth0"].map(str::to_owned));
        let facts = Facts {
            service: &self.definition.name,
            role: self.name,
            node: "<node_name>".to_owned(),
            pod: "<pod_name>".to_owned(),
            cpu_limit: self.container.cpu.map_or(1, |millicores| millicores.div_ceil(1000)).to_string(),
            memory_limit: (u64::from(self.container.ram.unwrap_or(1024)) << 20).to_string(),
            networks: interfaces.map(|interface| (interface.clone(), format!("<address of {interface}>"))),
        };
        facts.add_to(&mut values);
        environment(inputs.library.clone(), &values, inputs.addresses.clone().unwrap_or_default())
    }
}

/// Masks a secret. A list or a map keeps its shape, so that a loop over it still works.
fn masked(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(masked).collect(),
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), masked(value))).collect(),
        _ => MASK.into(),
    }
}
