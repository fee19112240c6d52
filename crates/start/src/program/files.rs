//! Renders the config files, and puts them in place with their owner and mode.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::net::ToSocketAddrs;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::Result;
use super::account::Account;
use crate::templates::{self, Facts, Library};
use crate::workflow::{PARAMETERS_KEY, Parameters, Workflow, insert, key, variable, with_secrets};

pub fn install(folder: &Path) -> Result<()> {
    // An init container runs again when its Pod's sandbox does, and the old copy may still be running.
    let part = folder.join("towpath-start.part");
    let program = folder.join("towpath-start");
    let copied = fs::copy("/proc/self/exe", &part).and_then(|_| fs::rename(&part, &program));
    copied.map_err(|error| format!("cannot write {}: {error}; mount a writable volume there", program.display()))
}

pub fn read(config: &Path, key: &str) -> Result<String> {
    let path = config.join(key);
    fs::read_to_string(&path)
        .map_err(|error| format!("cannot read {}: {error}; sync the service again", path.display()))
}

pub fn read_json<T: DeserializeOwned>(config: &Path, key: &str) -> Result<T> {
    serde_json::from_str(&read(config, key)?)
        .map_err(|error| format!("{key} does not fit at line {}; use the start image of this Towpath", error.line()))
}

pub fn render_all(workflow: &Workflow, config: &Path) -> Result<()> {
    if workflow.files.is_empty() {
        return Ok(());
    }
    let texts = |kind, names: &[String]| {
        names.iter().map(|name| Ok((name.clone(), read(config, &key(kind, name))?))).collect::<Result<_>>()
    };
    let library =
        Library { templates: texts("template", &workflow.templates)?, macros: texts("macro", &workflow.macros)? };
    let Parameters { mut values, addresses, interfaces } = read_json(config, PARAMETERS_KEY)?;
    for secret in &workflow.secrets {
        let value = if secret.is_json { read_json(config, &secret.key)? } else { read(config, &secret.key)?.into() };
        insert(&mut values, &secret.path, value);
    }
    facts(workflow, interfaces).add_to(&mut values);

    let mut jinja = templates::environment(Arc::new(library), &values, addresses.unwrap_or_default())
        .map_err(|error| error.to_string())?;
    jinja.add_filter("gethostbyname", |name: String| {
        let found = (&*name, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        found
            .map(|address| address.ip().to_string())
            .ok_or_else(|| templates::refusal(format!("{name} has no address")))
    });
    for file in &workflow.files {
        let text = jinja.get_template(&file.template).and_then(|template| template.render(())).map_err(|error| {
            let error = templates::innermost(&error);
            // The detail may quote a value, so it is shown only if no value is secret.
            let cause = match error.detail() {
                Some(detail) if workflow.secrets.is_empty() => detail.to_owned(),
                _ => error.kind().to_string(),
            };
            let name = error.name().unwrap_or(&file.template);
            let line = error.line().unwrap_or(1);
            format!("cannot render {}: {name}:{line}: {cause}", file.path)
        })?;
        let owner = file.user.as_deref().map(Account::find).transpose();
        let owner = owner.map_err(|error| format!("cannot write {}: {error}", file.path))?;
        let path = with_secrets(&file.path, |key| read(config, key))?;
        write(Path::new(&path), &file.perm, &text, owner.as_ref()).map_err(|error| {
            format!("cannot write {}: {error}; check that the image's user may write there", file.path)
        })?;
    }
    Ok(())
}

fn facts(workflow: &Workflow, interfaces: Option<[String; 2]>) -> Facts<'_> {
    let from_environment = |name| std::env::var(name).unwrap_or_default();
    let network = |interface: String| {
        let address = address_of(&interface).unwrap_or_else(|| from_environment(variable::POD_ADDRESS));
        (interface, address)
    };
    let of_pod = || ("eth0".to_owned(), from_environment(variable::POD_ADDRESS));
    Facts {
        service: &workflow.service,
        role: &workflow.name,
        node: from_environment(variable::NODE_NAME),
        pod: from_environment(variable::POD_NAME),
        cpu_limit: from_environment(variable::CPU_LIMIT),
        memory_limit: from_environment(variable::MEMORY_LIMIT),
        networks: interfaces.map_or_else(|| [of_pod(), of_pod()], |interfaces| interfaces.map(network)),
    }
}

fn address_of(interface: &str) -> Option<String> {
    let mut own = nix::ifaddrs::getifaddrs().ok()?.filter(|found| found.interface_name == interface);
    own.find_map(|found| Some(found.address?.as_sockaddr_in()?.ip().to_string()))
}

fn write(path: &Path, mode: &str, text: &str, owner: Option<&Account>) -> io::Result<()> {
    let mode = u32::from_str_radix(mode, 8).map_err(io::Error::other)?;
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    // The last start may have left it read-only, or a link in its place. A mounted file stays, and is written over.
    let _ = fs::remove_file(path);
    let mut opened = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    opened.write_all(text.as_bytes())?;
    // The owner is set before the mode, since a change of owner clears the set-user-id bit.
    if let Some(owner) = owner {
        fchown(&opened, Some(owner.user), Some(owner.group))?;
    }
    opened.set_permissions(Permissions::from_mode(mode))
}
