//! Sets up Jinja with the functions and filters that service definitions use. A template can read nothing but its
//! library and its variables.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueOrKwargs, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};
use serde_json::{Map, json};

use super::address::{Addresses, Port};
use super::mentions::Mentions;

/// One step is an instruction, or 64 bytes of data, so this bounds both time and memory.
pub const MAX_STEPS: u64 = 500_000;
const MAX_CALL_DEPTH: usize = 100;
/// This prefix sets the names of macro files apart from those of templates, which never start with a slash.
pub const MACROS: &str = "/macros/";

/// The texts of templates and macro files, by their names.
#[derive(Clone, Default, serde::Serialize)]
pub struct Library {
    pub templates: BTreeMap<String, String>,
    pub macros: BTreeMap<String, String>,
}

impl Library {
    pub fn text(&self, name: &str) -> Option<&String> {
        name.strip_prefix(MACROS).map_or_else(|| self.templates.get(name), |name| self.macros.get(name))
    }

    /// Returns a template's text with imports for the macro files that it uses. They go on its first line, so that
    /// lines keep their numbers.
    fn source(&self, name: &str) -> Option<String> {
        let text = self.text(name)?;
        let is_other = |used: &&String| self.macros.contains_key(*used) && name.strip_prefix(MACROS) != Some(used);
        let mentions = Mentions::of(text);
        let imports =
            mentions.names.iter().filter(is_other).map(|used| format!("{{% import '{MACROS}{used}' as {used} %}}"));
        Some(imports.collect::<String>() + text)
    }
}

/// What a config template knows of the container that it is for.
pub struct Facts<'a> {
    pub service: &'a str,
    pub role: &'a str,
    pub node: String,
    pub pod: String,
    pub cpu_limit: String,
    pub memory_limit: String,
    /// These are the private and the public network, each as an interface and its address.
    pub networks: [(String, String); 2],
}

impl Facts<'_> {
    pub fn add_to(self, variables: &mut Map<String, serde_json::Value>) {
        let [private, public] = self.networks.map(|(iface, address)| json!({"iface": iface, "address": address}));
        let facts = [
            ("service_name", self.service.into()),
            ("role_name", self.role.into()),
            ("node_name", self.node.into()),
            ("pod_name", self.pod.into()),
            ("cpu_limit", self.cpu_limit.into()),
            ("memory_limit", self.memory_limit.into()),
            ("network_topology", json!({"private": private, "public": public})),
        ];
        variables.extend(facts.map(|(name, value)| (name.to_owned(), value)));
    }
}

/// Makes the Jinja environment. A template may test an undefined name, and any other use of one is an error.
pub fn environment(
    library: Arc<Library>,
    variables: &Map<String, serde_json::Value>,
    addresses: Addresses,
) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(MAX_STEPS));
    jinja.set_recursion_limit(MAX_CALL_DEPTH);
    // Only in debug mode does an error name what is undefined.
    jinja.set_debug(true);
    jinja.set_loader(move |name| Ok(library.source(name)));
    // `debug` would print every variable. With `namespace`, a loop could nest a value until the stack overflows.
    jinja.remove_global("debug");
    jinja.remove_global("namespace");

    for (name, value) in variables {
        jinja.add_global(name.clone(), Value::from(Serde(value)));
    }
    jinja.add_function("address", move |arguments: Rest<ValueOrKwargs>| address(&addresses, &arguments.into_values()));
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(refusal(message)));
    jinja.add_filter("bool", |value: Value| ["true", "yes", "on", "1"].contains(&&*value.to_string().to_lowercase()));
    jinja.add_filter("host", |url: String| {
        url.split_once("://").map_or(&*url, |(_, rest)| rest).split(['/', '?', '#']).next().map(str::to_owned)
    });
    // This returns the name unchanged. In a container, it is replaced by a filter that looks the name up.
    jinja.add_filter("gethostbyname", |name: String| name);
    Ok(jinja)
}

fn address(addresses: &Addresses, arguments: &[Value]) -> Result<String, Error> {
    let (service, port, external, scheme, named): (String, Option<Value>, Option<bool>, Option<bool>, Kwargs) =
        from_args(arguments)?;
    let is_named = named.has("port");
    let port = port.or(named.get("port")?).map(|port| read_port(&port)).transpose()?;
    // An optional argument that is undefined would pass for one that is left out.
    if arguments.iter().any(Value::is_undefined) || (is_named && port.is_none()) {
        return Err(refusal("an argument of address() is an undefined parameter"));
    }
    let is_external = external.or(named.get("external")?).unwrap_or(false);
    let has_scheme = scheme.or(named.get("with_scheme")?).unwrap_or(false);
    named.assert_all_used()?;
    if is_external && port.is_none() {
        return Err(refusal("an external address needs a port"));
    }
    let (scheme, place) = addresses.of(&service, port.as_ref(), is_external);
    Ok(if has_scheme { format!("{scheme}://{place}") } else { place })
}

pub fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn read_port(port: &Value) -> Result<Port, Error> {
    let field = |name| port.get_attr(name).ok().filter(Value::is_true).map(|value| value.to_string());
    let container = field("cont").or_else(|| port.is_integer().then(|| port.to_string()));
    let container = container.ok_or_else(|| refusal("the port of an address is a number, or a map with `cont`"))?;
    Ok(Port { container, node: field("node"), ingress: field("ingress") })
}

/// Returns the error in the innermost template, for an error that passed through imports and includes.
pub fn innermost(mut error: &Error) -> &Error {
    while let Some(inner) = std::error::Error::source(error).and_then(|source| source.downcast_ref::<Error>()) {
        error = inner;
    }
    error
}
