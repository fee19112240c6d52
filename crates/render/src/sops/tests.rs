//! Tests decryption with a project's own key, which only a server's configuration can set.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use super::Keys;
use crate::{Environment, Renderer};
use towpath_config as config;
use towpath_core::object::ServiceId;
use towpath_git::Origin;

fn run(folder: &Path, line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

#[tokio::test]
async fn a_project_has_its_own_age_key_and_reaches_no_service_that_a_file_names() {
    if !["sops", "age-keygen", "kustomize"].into_iter().all(towpath_testkit::has_program) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let source = ".keptn/services/web/kustomize";
    let write = |path: &str, text: &str| {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text).unwrap();
    };
    run(root, "age-keygen -o ours");
    run(root, "age-keygen -o theirs");
    let recipient = run(root, "age-keygen -y ours");
    write("ours", &format!("\u{feff}{}", fs::read_to_string(root.join("ours")).unwrap().replace('\n', "\r\n")));
    write(
        ".keptn/shipyard.yaml",
        "apiVersion: spec.keptn.sh/0.2.3\nkind: Shipyard\nmetadata: {name: p}\nspec: {stages: [{name: dev}]}",
    );
    write(".keptn/stages/dev/web/metadata.yaml", "version: HEAD");
    let kustomization = "resources: [a.yaml, b.json]\nsecretGenerator: [{name: c, envs: [c.env], files: [d.bin]}]";
    write(&format!("{source}/kustomization.yaml"), kustomization);

    let vault = TcpListener::bind("127.0.0.1:0").unwrap();
    vault.set_nonblocking(true).unwrap();
    let address = format!("http://{}", vault.local_addr().unwrap());
    let fields = [
        ("vault_address", &*address),
        ("engine_path", "e"),
        ("key_name", "k"),
        ("created_at", "2026-01-01T00:00:00Z"),
        ("enc", "x"),
    ];
    let entry = fields.into_iter().collect::<serde_json::Value>();
    let flat: String =
        fields.iter().map(|(key, value)| format!("sops_hc_vault__list_0__map_{key}={value}\n")).collect();
    let as_json = ("\"sops\": {", format!("\"sops\": {{\"hc_vault\": [{entry}],"));
    for (name, text, (place, with_vault)) in [
        (
            "a.yaml",
            "# Ours.\napiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData: {a: one}",
            ("\nsops:\n", format!("\nsops:\n    hc_vault: [{entry}]\n")),
        ),
        (
            "b.json",
            r#"{"kind": "Secret", "apiVersion": "v1", "metadata": {"name": "b"}, "stringData": {"b": "two"}}"#,
            as_json.clone(),
        ),
        ("c.env", "c=three", ("sops_mac=", format!("{flat}sops_mac="))),
        ("d.bin", "four", as_json),
    ] {
        let path = format!("{source}/{name}");
        write(&path, text);
        let sealed = run(root, &format!("sops encrypt --age {recipient} {path}"));
        assert!(sealed.contains(place));
        write(&path, &sealed.replace(place, &with_vault));
    }

    let project = config::load(Origin::new(root.to_str().unwrap(), None, root).snapshot().unwrap()).unwrap();
    let inputs = project.placements[&ServiceId::new("dev", "web")].inputs.clone().unwrap();
    let render = async |renderer: &Renderer| {
        let rendered =
            renderer.render(&inputs, &Environment::default()).await.map_err(|problems| problems[0].to_string())?;
        let values =
            rendered.all().flat_map(|object| towpath_core::object::Object::secret_data(&object.value).into_values());
        Ok::<_, String>(values.map(|value| String::from_utf8(value).unwrap()).collect::<Vec<_>>().join(" "))
    };
    let with = |keys| Renderer::new(root, "runner").with_keys(keys);
    let own = with(Keys::AgeFile(root.join("ours")));
    assert_eq!(render(&own).await.unwrap(), "one two three four");
    assert!(render(&with(Keys::None)).await.unwrap_err().contains("a.yaml: cannot decrypt it: the project has no key"));
    assert!(
        render(&with(Keys::AgeFile(root.join("absent")))).await.unwrap_err().contains("cannot use the project's key")
    );
    fs::rename(root.join("theirs"), root.join("ours")).unwrap();
    assert!(render(&own).await.unwrap_err().contains("it is not encrypted for the project's age key"));
    assert!(render(&with(Keys::Ambient)).await.unwrap_err().contains("`sops` has no key"));
    assert!(vault.accept().is_err(), "the Vault that the files name was asked");
}
