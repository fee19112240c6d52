//! Tells where a module's own backend keeps its state, so that two modules that would share one can be told apart.

use std::collections::BTreeMap;

use serde_json::Value;

use towpath_core::digest::Hasher;
use towpath_core::object::Object;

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
        "local" => &[&["/path"]],
        "pg" => &[
            &["/conn_str", "PG_CONN_STR"],
            &["PGHOST"],
            &["PGPORT"],
            &["PGDATABASE"],
            &["/schema_name", "PG_SCHEMA_NAME"],
            &["/table_name", "PG_TABLE_NAME"],
        ],
        "s3" => &[
            &["/endpoints/s3", "/endpoint", "AWS_ENDPOINT_URL_S3", "AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL"],
            &["/bucket"],
            &["/key"],
        ],
        _ => &[],
    }
}

/// A hash of the state's address. `backend` has the `type` and the `config` that `init` has settled on.
pub fn location(backend: &Value, environment: &BTreeMap<String, String>) -> String {
    let kind = backend.text("/type");
    let settings = &backend["config"];
    let read = |name: &str| match settings.pointer(name) {
        Some(value) if !value.is_null() => Some(value.to_text()),
        _ => environment.get(name).cloned(),
    };

    let mut hasher = Hasher::default();
    hasher.part(kind);
    for names in parts_of(kind) {
        let value = names.iter().filter_map(|name| read(name)).find(|value| !value.is_empty()).unwrap_or_default();
        hasher.part(without_credentials(&value).trim_matches('/'));
    }
    if parts_of(kind).is_empty() {
        hasher.json(settings);
    }
    if let Some(workspace) = read("TF_WORKSPACE").filter(|name| !matches!(name.as_str(), "" | "default")) {
        // Only a named workspace is stored under these.
        hasher.part(workspace).json(&settings["workspace_key_prefix"]).json(&settings["workspace_dir"]);
    }
    hasher.finish().short(32)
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
        location(&json!({"type": kind, "config": config}), &environment)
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
}
