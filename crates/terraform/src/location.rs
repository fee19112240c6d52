//! Tells where a module's own backend keeps its state, so that two modules that would share one can be told apart.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::postgres::Database;
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};

/// For each part of a state's address, where it can be set, strongest first. A name that starts with `/` points into
/// the backend's settings, and any other is an environment variable. Credentials and options are not part of it.
fn parts_of(backend: &str) -> &'static [&'static [&'static str]] {
    match backend {
        "azurerm" => &[&["/storage_account_name"], &["/container_name"], &["/key"]],
        "cloud" | "remote" => {
            &[&["/hostname", "TF_CLOUD_HOSTNAME"], &["/organization", "TF_CLOUD_ORGANIZATION"], &["/workspaces"]]
        }
        "consul" => &[&["/address", "CONSUL_HTTP_ADDR"], &["/datacenter"], &["/path"]],
        "cos" | "oss" => &[&["/bucket"], &["/prefix"], &["/key"]],
        "gcs" => &[&["/bucket"], &["/prefix"]],
        "http" => &[&["/address", "TF_HTTP_ADDRESS"]],
        "kubernetes" => &[
            &["/host", "KUBE_HOST"],
            &["/config_path", "/config_paths", "KUBE_CONFIG_PATH", "KUBE_CONFIG_PATHS"],
            &["/config_context", "KUBE_CTX"],
            &["/namespace", "KUBE_NAMESPACE"],
            &["/secret_suffix"],
        ],
        "pg" => &[&["/schema_name", "PG_SCHEMA_NAME"], &["/table_name", "PG_TABLE_NAME"]],
        "s3" => &[
            &["/endpoints/s3", "/endpoint", "AWS_ENDPOINT_URL_S3", "AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL"],
            &["/bucket"],
            &["/key"],
        ],
        _ => &[],
    }
}

/// The value that a backend uses for a part of its address that is not set. `setting` is the part's first name.
fn default_of(backend: &str, setting: &str) -> &'static str {
    match (backend, setting) {
        ("cloud" | "remote", "/hostname") => "app.terraform.io",
        ("consul", "/address") => "127.0.0.1:8500",
        ("kubernetes", "/namespace") => "default",
        ("oss", "/prefix") => "env:",
        ("cos" | "oss", "/key") => "terraform.tfstate",
        ("pg", "/schema_name") => "terraform_remote_state",
        ("pg", "/table_name") => "states",
        _ => "",
    }
}

/// A backend that a module names, with the environment that Terraform runs in.
pub struct OwnBackend<'a> {
    /// The backend's `type` and `config`, as `init` has recorded them.
    pub recorded: &'a Value,
    pub environment: &'a BTreeMap<String, String>,
}

impl OwnBackend<'_> {
    pub fn kind(&self) -> &str {
        self.recorded.text("/type")
    }

    /// Returns the first of these settings and environment variables that is set and not empty.
    fn first_of(&self, names: &[&str]) -> Option<String> {
        let read = |name: &&str| match self.recorded["config"].pointer(name) {
            Some(value) if !value.is_null() => Some(value.to_text()),
            _ => self.environment.get(*name).cloned(),
        };
        names.iter().filter_map(read).find(|value| !value.is_empty())
    }

    /// Returns the workspace, unless that is the default one.
    fn named_workspace(&self) -> Option<String> {
        self.first_of(&["TF_WORKSPACE"]).filter(|name| name != "default")
    }

    /// Returns the file in which a `local` backend keeps the state. A named workspace ignores the setting `path`.
    fn local_file(&self) -> PathBuf {
        let file = match self.named_workspace() {
            Some(workspace) => {
                let folder = self.first_of(&["/workspace_dir"]).unwrap_or_else(|| "terraform.tfstate.d".to_owned());
                Path::new(&folder).join(workspace).join("terraform.tfstate")
            }
            None => self.first_of(&["/path"]).unwrap_or_else(|| "terraform.tfstate".to_owned()).into(),
        };
        let mut normalized = PathBuf::new();
        for component in file.components() {
            if component == Component::ParentDir {
                normalized.pop();
            } else {
                normalized.push(component);
            }
        }
        normalized
    }

    /// Refuses a `local` backend whose state would be deleted with the run's folder or its Pod.
    pub fn check_outlasts_run(&self, in_pod: bool) -> Result<()> {
        if self.kind() != "local" || (!in_pod && self.local_file().is_absolute()) {
            return Ok(());
        }
        let problem = Problem::new("its `local` backend would lose the state when the run ends");
        if !in_pod && self.named_workspace().is_some() {
            return Err(
                problem.hint("`path` does not apply with `TF_WORKSPACE`; set `workspace_dir` to an absolute path")
            );
        }
        Err(problem.hint("remove the backend, or name another"))
    }

    /// Returns a hash of the state's address, which is the same however that address is spelled.
    pub fn location(&self) -> String {
        let kind = self.kind();
        let mut hasher = Hasher::default();
        hasher.part(kind);
        if kind == "local" {
            return hasher.part(self.local_file().display().to_string()).finish().short(32);
        }
        if kind == "pg" {
            let connection = self.first_of(&["/conn_str", "PG_CONN_STR"]).unwrap_or_default();
            let database = Database::resolve(&connection, self.environment);
            hasher.part(database.host).part(database.port).part(database.name);
        }
        for names in parts_of(kind) {
            let value = self.first_of(names).unwrap_or_else(|| default_of(kind, names[0]).to_owned());
            hasher.part(without_credentials(&value).trim_matches('/'));
        }
        if parts_of(kind).is_empty() {
            hasher.json(&self.recorded["config"]);
        }
        if let Some(workspace) = self.named_workspace() {
            // Only a named workspace is stored under this prefix.
            let prefix = self.first_of(&["/workspace_key_prefix"]).unwrap_or_else(|| "env:".to_owned());
            hasher.part(workspace).part(prefix);
        }
        hasher.finish().short(32)
    }
}

fn without_credentials(address: &str) -> String {
    match url::Url::parse(address) {
        Ok(mut url) => {
            let _ = url.set_username("");
            let _ = url.set_password(None);
            url.into()
        }
        Err(_) => address.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(kind: &str, config: Value, environment: &[(&str, &str)]) -> String {
        let environment = environment.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        OwnBackend { recorded: &json!({"type": kind, "config": config}), environment: &environment }.location()
    }

    #[test]
    fn a_location_follows_the_address_and_not_the_credentials() {
        let plain = json!({"bucket": "states", "key": "db", "profile": null});
        let here = of("s3", plain.clone(), &[]);
        assert_eq!(here, of("s3", json!({"bucket": "states", "key": "db", "profile": "dev"}), &[]));
        assert_eq!(here, of("s3", plain.clone(), &[("AWS_ACCESS_KEY_ID", "other"), ("TF_WORKSPACE", "default")]));
        assert_ne!(here, of("s3", json!({"bucket": "states", "key": "dev/db"}), &[]));
        assert_ne!(here, of("s3", plain.clone(), &[("TF_WORKSPACE", "dev")]));
        assert_ne!(here, of("s3", plain, &[("AWS_ENDPOINT_URL_S3", "https://dev.example.com")]));

        let database = |url| of("pg", json!({}), &[("PG_CONN_STR", url)]);
        assert_eq!(database("postgres://dev:one@db/states"), database("postgres://prod:two@db/states"));
        assert_ne!(database("postgres://db/dev"), database("postgres://db/prod"));
        assert_ne!(of("new", json!({"place": "a"}), &[]), of("new", json!({"place": "b"}), &[]));
    }

    #[test]
    fn every_spelling_of_a_postgres_database_has_one_location() {
        let database = |text| of("pg", json!({}), &[("PG_CONN_STR", text)]);
        let here = database("postgres://db/states");
        for spelling in [
            "postgres://prod:one@db/states?application_name=prod",
            "postgresql://dev:t%40o@DB:5432/st%61tes?sslmode=disable&application_name=dev",
            "postgres://dev:two@/?host=db&dbname=states",
            "host=db dbname=states user=prod password=one",
            r"password='a \' dbname=other' user = dev port=5432 dbname = 'states' host=db",
            "host=db user=states",
        ] {
            assert_eq!(database(spelling), here, "{spelling}");
        }
        assert_eq!(of("pg", json!({}), &[("PGHOST", "db"), ("PGDATABASE", "states")]), here);
        assert_eq!(of("pg", json!({"conn_str": "postgres://db/states"}), &[("PGHOST", "unused")]), here);
        let in_schema = |schema| of("pg", json!({"conn_str": "postgres://db/states", "schema_name": schema}), &[]);
        assert_eq!(in_schema("terraform_remote_state"), here);
        assert_ne!(in_schema("dev"), here);
        for other in ["postgres://db:5433/states", "host=other dbname=states", "host=db user=dev"] {
            assert_ne!(database(other), here, "{other}");
        }
        assert_eq!(database("postgres://[::1]/states"), database("host=::1 port=5432 dbname=states"));
    }

    #[test]
    fn every_spelling_of_a_local_file_has_one_location() {
        let file = |path| of("local", json!({"path": path}), &[]);
        for spelling in ["/states//db", "/states/./db", "/states/dev/../db", "//states/db"] {
            assert_eq!(file(spelling), file("/states/db"), "{spelling}");
        }
        assert_ne!(file("/states/dev/db"), file("/states/db"));
        let blue = of("local", json!({"path": "/unused", "workspace_dir": "/states/"}), &[("TF_WORKSPACE", "blue")]);
        assert_eq!(blue, file("/states/blue/terraform.tfstate"));
    }

    #[test]
    fn a_named_workspace_outlasts_the_run_only_in_an_absolute_workspace_dir() {
        let environment = BTreeMap::from([("TF_WORKSPACE".to_owned(), "blue".to_owned())]);
        let check = |config: Value, in_pod| {
            OwnBackend { recorded: &json!({"type": "local", "config": config}), environment: &environment }
                .check_outlasts_run(in_pod)
        };
        assert!(check(json!({"path": "/states/db"}), false).unwrap_err().to_string().contains("workspace_dir"));
        assert!(check(json!({"path": "/states/db", "workspace_dir": "relative"}), false).is_err());
        assert!(check(json!({"workspace_dir": "/states"}), false).is_ok());
        assert!(check(json!({"workspace_dir": "/states"}), true).is_err());
    }
}
