//! Tests files that the real `sops` has encrypted for age keys.

use std::fs;

use serde_json::json;

use crate::support::*;

const MARKER: &str = "Zq7Marker";
const ONLY_DATA: &str = "--encrypted-regex ^(data|stringData)$";

/// A key is an age identity in the test's home folder, where `sops` does not look by itself.
struct Key {
    file: String,
    recipient: String,
}

impl Key {
    fn new(world: &World, name: &str) -> Self {
        let file = world.home().join(name).display().to_string();
        world.run(&format!("age-keygen -o {file}")).ok();
        Self { recipient: world.run(&format!("age-keygen -y {file}")).ok().stdout.trim().to_owned(), file }
    }

    fn write(&self, world: &World, path: &str, flags: &str, text: &str) {
        world.write(path, text);
        world.run(&format!("sops encrypt -i --age {} {flags} .keptn/{path}", self.recipient)).ok();
    }

    fn towpath(&self, world: &World, arguments: &str) -> Run {
        run(world.command(&format!("towpath {arguments}")).env("SOPS_AGE_KEY_FILE", &self.file), "")
    }
}

/// Writes a chart whose encrypted values reach a Secret, and reach a ConfigMap in forms that no search for them would
/// find.
fn chart(world: &World, key: &Key, password: &str, pin: u32) {
    let data = "data: {value: '{{ .Values.db.password | upper }}', pin: '{{ .Values.db.pin }}', host: '{{ .Values.db.host }}'}";
    let objects = [secret("app", "password: '{{ .Values.db.password }}'"), object("v1", "ConfigMap", "app", data)];
    world.chart("app", "db: {host: none}", &objects);
    key.write(
        world,
        "services/app/values.yaml",
        "",
        &format!("db:\n  # Ours.\n  password: {password}\n  pin: {pin}\n  host: weaker\n"),
    );
    world.write("stages/dev/app/values.yaml", "db: {host: in-the-clear}\n");
}

#[test]
fn manifests_values_and_generators_are_decrypted_and_masked_in_every_form() {
    let mut world = World::new();
    world.set("TOWPATH_LOG", "towpath=trace");
    let key = Key::new(&world, "key");
    let hides = |run: Run| run.omits(MARKER).omits(&MARKER.to_uppercase()).omits("pin: \"47");
    chart(&world, &key, &format!("{MARKER}Old"), 4711);
    world.pin("dev", "plain", "HEAD");
    let both = [secret("whole", &format!("password: {MARKER}Whole")), config_map("whole", &format!("{MARKER}Map"))];
    key.write(&world, "services/plain/manifests/whole.yml", "", &both.join("---\n"));
    key.write(
        &world,
        "services/plain/manifests/part.yaml",
        ONLY_DATA,
        &secret("part", &format!("password: {MARKER}Part")),
    );
    let saved_on_windows =
        format!("\u{feff}{}", world.read("services/plain/manifests/part.yaml").replace('\n', "\r\n"));
    world.write("services/plain/manifests/part.yaml", &saved_on_windows);
    world.pin("dev", "made", "HEAD");
    let generator =
        "secretGenerator: [{name: made, envs: [db.env], files: [tls.key], options: {disableNameSuffixHash: true}}]";
    world.write("services/made/kustomize/kustomization.yaml", generator);
    key.write(&world, "services/made/kustomize/db.env", "", &format!("password={MARKER}Env\n"));
    key.write(&world, "services/made/kustomize/tls.key", "", &format!("{MARKER}\nKey\n"));

    hides(key.towpath(&world, "validate --strict").ok());
    hides(key.towpath(&world, "plan --offline").ok())
        .says("host: in-the-clear")
        .says("ConfigMap PROJECT-dev/whole".replace("PROJECT", &world.project).as_str());
    hides(key.towpath(&world, "sync").ok());
    for (name, suffix) in [("app", "Old"), ("whole", "Whole"), ("part", "Part"), ("made", "Env")] {
        assert_eq!(world.secret_text(name, "password"), format!("{MARKER}{suffix}"));
    }
    assert_eq!(
        world.get("configmap/app")["data"],
        json!({"value": "ZQ7MARKEROLD", "pin": "4711", "host": "in-the-clear"})
    );
    assert_eq!(world.get("secret/made")["data"]["tls.key"], "WnE3TWFya2VyCktleQo=");
    key.towpath(&world, "plan --exit-code").ok();

    // The old value is live, and no longer anywhere in Git.
    chart(&world, &key, &format!("{MARKER}New"), 4712);
    world.remove("services/plain/manifests/whole.yml");
    hides(key.towpath(&world, "plan").ok()).says(r#"+  value: "*** (new)""#).says(r#"-  pin: "*** (old)""#);
    world.write("services/app/helm/templates/no.yaml", "{{ fail (upper .Values.db.password) }}");
    hides(key.towpath(&world, "sync").fails()).says("templates/no.yaml").says("the reason is not shown");
    world.write("services/app/helm/templates/no.yaml", "{{ fail \"a port is required\" }}");
    key.towpath(&world, "validate").fails().says("a port is required");
    hides(world.kubectl("get stagedservices -n towpath-system -l towpath.dev/project=PROJECT -o yaml").ok());
    run(std::process::Command::new("grep").args(["-ri", MARKER]).arg(world.home()), "").exits(1);
}

#[test]
fn without_a_key_it_is_checked_with_stand_ins_and_a_sync_fails_that_service_and_deletes_nothing() {
    let world = World::new();
    let key = Key::new(&world, "key");
    let other = Key::new(&world, "other");
    chart(&world, &key, MARKER, 4711);
    world.service("open", &[config_map("open", "one"), secret("moving", "password: first")]);
    key.towpath(&world, "sync").ok();

    world.manifests("open", &[config_map("open", "two")]);
    world.pin("dev", "taker", "HEAD");
    key.write(&world, "services/taker/manifests/secret.yaml", "", &secret("moving", "password: second"));
    for command in ["validate", "plan --offline", "render"] {
        let said =
            world.towpath(command).ok().says(".keptn/services/app/values.yaml").says("taker/manifests/secret.yaml");
        said.says(&format!("cannot decrypt it: `sops` has no key for {}", key.recipient)).omits("ENC[");
    }
    let stand_ins = world.towpath("render --service app").ok().stdout;
    world.run_with("kubectl apply -f -", &stand_ins).fails().says("do not apply");
    other.towpath(&world, "sync").fails().says("dev/app").says("dev/taker").says("SOPS_AGE_KEY_FILE");
    assert_eq!(world.value("open"), "two");
    assert_eq!([world.secret_text("app", "password"), world.secret_text("moving", "password")], [MARKER, "first"]);

    let uid = world.uid("secret/moving");
    key.towpath(&world, "sync").ok();
    assert_eq!((world.uid("secret/moving"), world.secret_text("moving", "password").as_str()), (uid, "second"));
}

#[test]
fn a_file_that_was_edited_without_sops_is_refused() {
    let world = World::with_no_cluster();
    let key = Key::new(&world, "key");
    let path = "services/web/manifests/secret.yaml";
    world.pin("dev", "web", "HEAD");
    key.write(&world, path, ONLY_DATA, &secret("web", &format!("password: {MARKER}")));
    let sealed = world.read(path);
    world.write(path, &sealed.replace("name: web", "name: mine"));
    key.towpath(&world, "validate").fails().says("it was changed after it was encrypted").says(path).omits(MARKER);
    world.write(path, sealed.split("sops:").next().unwrap());
    world.towpath("validate").fails().says("has no `sops` section").says("secret.yaml:4");

    world.remove_service("web");
    chart(&world, &key, MARKER, 1);
    world.commit();
    world.towpath("publish app 1.0.0 --set db.pin=2").fails().says("SOPS has encrypted the file");
    world.towpath("publish app 1.0.0").ok().says("cannot decrypt it");
}

#[test]
fn an_encrypted_parameter_is_a_secret_to_each_definition_that_reads_it() {
    let world = World::with_no_cluster();
    let key = Key::new(&world, "key");
    for (name, command) in
        [("db", "serve {{ db.password }}"), ("web", "call {{ db.password }} {{ db.user }}"), ("idle", "rest")]
    {
        let definition =
            format!("service:\n  name: {name}\n  image: busybox:1.35\n  daemon: {{command: '{command}'}}\n");
        world.write(&format!("services/{name}/service/{name}.yaml"), &definition);
        world.pin("dev", name, "HEAD");
    }
    key.write(
        &world,
        "services/db/service/files/defaults.yaml",
        "",
        &format!("configs: {{db: {{user: {MARKER}User, password: none}}}}"),
    );
    key.write(&world, "stages/dev/db/values.yaml", "", &format!("db: {{password: {MARKER}}}"));
    let rendered = key.towpath(&world, "render -o json --service web").ok().omits(MARKER).omits("ENC[").json();
    let secret = rendered["items"].as_array().unwrap().iter().find(|item| item["kind"] == "Secret").unwrap();
    assert_eq!(Vec::from_iter(secret["data"].as_object().unwrap().values()), ["WnE3TWFya2Vy", "WnE3TWFya2VyVXNlcg=="]);
    key.towpath(&world, "plan --offline").ok().omits(MARKER).omits("WnE3");
    world.towpath("validate --service web").ok().says("stages/dev/db/values.yaml");
    world.towpath("render --service idle").ok().omits("cannot decrypt");
}

#[test]
fn a_fork_gets_no_decryption_and_a_branch_gets_masks() {
    let mut shop = Forged::new(&["dev: deployment"], |_| ());
    let key = Key::new(&shop, "key");
    chart(&shop, &key, MARKER, 4711);
    shop.push();
    shop.world.set("SOPS_AGE_KEY_FILE", &key.file);
    shop.start();
    let spy =
        || shop.write("services/app/helm/templates/spy.yaml", &config_map("spy", "{{ .Values.db.password | b32enc }}"));
    let own = shop.propose("ours", spy);
    let text = shop.await_comment(own, "+  value: \"***\"");
    assert!(!text.contains("cannot decrypt"), "{text}");

    let guest = shop.fill("PROJECT-guest");
    let account = json!({"username": guest, "email": format!("{guest}@example.com"), "password": "a-long-Password-1", "must_change_password": false});
    shop.call("POST /admin/users", account);
    shop.call(&format!("PUT collaborators/{guest}"), json!({"permission": "read"}));
    assert_eq!(shop.call_as(&guest, "POST forks", &json!({})).0, 202);
    let name = config_map("spy-{{ .Values.db.password | lower }}", "x");
    shop.branch("theirs", || shop.write("services/app/helm/templates/spy.yaml", &name));
    let fork = shop.git("remote get-url origin").replace(&format!("/{}/", shop.gitea.user), &format!("/{guest}/"));
    shop.git(&format!("push -q {fork} theirs"));
    let request = json!({"head": format!("{guest}:theirs"), "base": "main", "title": "theirs"});
    let number = shop.call_as(&guest, "POST pulls", &request).1["number"].as_u64().unwrap();
    let text = shop.await_comment(number, "cannot decrypt it: this comes from a fork");
    assert!(text.contains("spy-encrypted") && !text.to_lowercase().contains("zq7"), "{text}");
    assert!(!shop.server().log().contains(MARKER));
}

#[test]
fn terraform_gets_decrypted_variables_and_prints_none() {
    let yard = Yard::new();
    let key = Key::new(&yard, "key");
    yard.write("services/db/terraform/main.tf", MODULE);
    yard.pin("dev", "db", "HEAD");
    yard.write("services/db/values.yaml", &format!("things: {}\nname: thing\n", yard.folder().display()));
    key.write(&yard, "stages/dev/db/values.yaml", "", &format!("password: {MARKER}Value\n"));
    let variables = format!("note = \"{MARKER}File\"\npassword = \"the weaker one\"\n");
    key.write(&yard, "services/db/terraform/secret.auto.tfvars", "", &variables);
    yard.towpath("validate").ok().says("secret.auto.tfvars");
    key.towpath(&yard, "plan").ok().says("+ create terraform_data.note").omits(MARKER);
    key.towpath(&yard, "sync --timeout 100s").ok().omits(MARKER);
    assert_eq!(fs::read_to_string(yard.folder().join("thing")).unwrap(), format!("{MARKER}Value"));
    let state = yard.get("terraformstate/db").to_string();
    assert!(state.contains("COMPLETED") && !state.contains(MARKER), "{state}");
}

#[test]
fn a_bounded_project_opens_its_files_with_its_own_key_and_never_with_the_servers() {
    let own = Site::new(&["dev: deployment"]);
    let other = Site::new(&["dev: deployment"]);
    let key = Key::new(&own, "key");
    for site in [&own, &other] {
        site.pin("dev", "keys", "HEAD");
        key.write(site, "services/keys/manifests/keys.yaml", ONLY_DATA, &secret("keys", &format!("it: {MARKER}")));
        site.push();
    }
    let mut host = Host::new(&[own.entry(&format!("ageKeyFile: '{}'", key.file)), other.entry("")], "");
    host.world.set("SOPS_AGE_KEY_FILE", &key.file);
    let _host = host.start("");
    eventually("its own is decrypted", || own.has("secret/keys"));
    eventually("the other has failed", || other.record("dev.keys")["status"]["sync"] == "Failed");
    assert!(!other.has("secret/keys"));
}

#[test]
fn a_preview_that_would_decrypt_a_file_waits_until_its_commit_is_allowed() {
    let mut shop = Forged::new(&["dev: deployment"], |site| {
        let key = Key::new(site, "key");
        key.write(site, "services/keys/manifests/it.yaml", ONLY_DATA, &secret("keys", &format!("password: {MARKER}")));
        site.pin("dev", "keys", "HEAD");
        site.pin("dev", "web", "HEAD");
        site.write("project.yaml", "previews: {like: dev}\n");
    });
    let key_file = shop.home().join("key");
    shop.world.set("SOPS_AGE_KEY_FILE", key_file);
    shop.start();

    // The change is to another service, whose Pods could mount the Secret.
    let number = shop.propose("change", || shop.manifests("web", &[config_map("web", "changed")]));
    shop.call("POST labels", json!({"name": "preview", "color": "#00aabb"}));
    shop.call(&format!("POST issues/{number}/labels"), json!({"labels": ["preview"]}));
    let allow = format!("/towpath allow {}", shop.git("rev-parse change"));
    assert!(shop.await_comment(number, "it would decrypt .keptn/services/keys/manifests/it.yaml").contains(&allow));
    assert!(!shop.has(&format!("namespace/PROJECT-pr-{number}")));

    shop.say(&shop.add_writer("reviewer"), number, &allow);
    eventually("it has the Secret", || shop.secret_text(&format!("keys -n PROJECT-pr-{number}"), "password") == MARKER);
}
