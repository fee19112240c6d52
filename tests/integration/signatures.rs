//! Tests SSH signatures: Towpath verifies those that Git makes, and Git verifies those that Towpath makes.

use std::fs;

use crate::support::*;

/// Makes a key in the home folder, which is `..` to every command.
fn make_key(world: &World, name: &str, kind: &str) {
    run(world.command(&format!("ssh-keygen -q -C {name} -t {kind} -f ../{name} -N")).arg(""), "").ok();
}

fn public_key(world: &World, name: &str) -> String {
    fs::read_to_string(world.home().join(format!("{name}.pub"))).unwrap()
}

fn allow(world: &World, names: &[&str]) {
    let lines: String = names.iter().map(|name| format!("{name}@example.com {}", public_key(world, name))).collect();
    fs::write(world.home().join("signers.new"), lines).unwrap();
    fs::rename(world.home().join("signers.new"), world.home().join("signers")).unwrap();
}

fn sign_as(world: &World, name: &str) {
    world.git(&format!("config user.signingKey {}/{name}", world.home().display()));
}

/// Makes Git sign its commits as `ann` from here on, and allows signatures by `ann` and `bot`.
fn require_signatures(world: &mut World) {
    for name in ["ann", "bot", "eve"] {
        make_key(world, name, "ed25519");
    }
    allow(world, &["ann", "bot"]);
    let signers = world.home().join("signers");
    world.git("config gpg.format ssh");
    world.git("config commit.gpgSign true");
    world.git(&format!("config gpg.ssh.allowedSignersFile {}", signers.display()));
    sign_as(world, "ann");
    world.set("TOWPATH_ALLOWED_SIGNERS", signers);
}

fn commit_unsigned(world: &World) {
    world.git("add -A");
    world.git("commit -q --no-gpg-sign --allow-empty -m unsigned");
}

#[test]
fn what_git_signs_with_each_kind_of_key_is_checked_against_the_operators_list() {
    let mut world = World::with_no_cluster();
    require_signatures(&mut world);
    world.service("web", &[config_map("web", "one")]);
    world.towpath("validate").fails().says("the folder has no commit");
    for (name, kind) in [("a", "ed25519"), ("b", "rsa -b 2048"), ("c", "ecdsa -b 256"), ("d", "ecdsa -b 384")] {
        make_key(&world, name, kind);
        sign_as(&world, name);
        world.commit();
        let fingerprint =
            world.run(&format!("ssh-keygen -l -f ../{name}")).ok().stdout.split(' ').nth(1).unwrap().to_owned();
        world
            .towpath("validate")
            .fails()
            .says(&format!("is signed by the key {fingerprint}, which is not an allowed signer"));
        allow(&world, &["ann", name]);
        world.towpath("validate").ok();
    }
    let list = |text: &str| {
        fs::write(world.home().join("signers"), text.replace("KEY", public_key(&world, "d").trim())).unwrap();
        world.towpath("validate")
    };
    list("\u{feff}# Ours.\r\n\r\n\"d d\" namespaces=\"file,g*\",valid-after=\"20200101\" KEY\r\n").ok();
    list("d valid-before=20200101Z KEY").fails().says("is not valid at that date");
    list("d namespaces=\"*,!git\" KEY").fails().says("it lists no key for Git");
    list("\nd cert-authority KEY").fails().says("signers:2").says("cert-authority");
    list("KEY").ok();

    world.manifests("web", &[config_map("web", "two")]);
    world.towpath("render").fails().says("objects.yaml").says("not committed, and so not signed");
    assert_eq!(world.rendered_values("--rev HEAD")["web"], "one");
    let altered = world.git("cat-file commit HEAD").replace("change", "chance") + "\n";
    let altered = world.run_with("git hash-object -t commit -w --stdin", &altered).ok().stdout;
    world.towpath(&format!("validate --rev {altered}")).fails().says("has a signature that does not hold");
}

#[test]
fn an_unsigned_head_or_tag_is_not_applied_and_deletes_nothing() {
    let mut world = World::new();
    require_signatures(&mut world);
    world.service("other", &[config_map("other", "one")]);
    world.manifests("web", &[config_map("web", "one")]);
    world.pin("dev", "web", "1");
    world.commit();
    world.git("tag -s -m one web-1");
    world.sync();

    world.remove_service("other");
    world.manifests("web", &[config_map("instead", "two")]);
    commit_unsigned(&world);
    world.towpath("sync").fails().says("is not signed").says("git commit -S");
    assert!(world.has("configmap/other"));

    world.pin("dev", "web", "2");
    world.commit();
    for (tag, why) in [
        ("web-2", "is not signed"),
        ("-a -m two web-2", "is not signed"),
        ("web-2 web-1", "was made under another name"),
    ] {
        world.git(&format!("tag -f {tag}"));
        world.towpath("sync").fails().says(&format!("the tag web-2 {why}"));
    }
    assert_eq!((world.value("web"), world.has("configmap/instead")), ("one".into(), false));
    world.git("tag -f -s -m two web-2 HEAD");
    world.sync();
    assert_eq!(world.value("instead"), "two");
}

#[test]
fn git_verifies_what_towpath_signs_and_nothing_is_signed_on_an_unsigned_commit() {
    let mut site = Site::new(&["dev: deployment"]);
    require_signatures(&mut site.world);
    let before = site.subjects();
    site.towpath("publish web 1.0.0 --signing-key ../bot").fails().says("is not signed");
    site.towpath(&format!("stage add qa --after dev {} --signing-key ../bot", site.url)).fails().says("is not signed");
    let unlisted =
        run(site.command("towpath publish web 1.0.0 --signing-key ../bot").env_remove("TOWPATH_ALLOWED_SIGNERS"), "");
    unlisted.exits(2).says("--allowed-signers");
    assert_eq!(site.subjects(), before);

    site.push();
    site.towpath("publish web 1.0.0").fails().says("has no key to sign with");
    site.towpath("publish web 1.0.0 --signing-key ../eve").fails().says("add the public key of ../eve");
    run(site.command("ssh-keygen -q -p -f ../eve -N a-passphrase -P").arg(""), "").ok();
    site.towpath("publish web 1.0.0 --signing-key ../eve").fails().says("ssh-agent");
    make_key(&site, "old", "ecdsa");
    allow(&site, &["ann", "bot", "old"]);
    for (version, key) in [("1.0.0", "bot"), ("1.1.0", "old")] {
        site.towpath(&format!("publish web {version} --signing-key ../{key}")).ok();
        let good = format!("Good \"git\" signature for {key}@example.com");
        site.run(&format!("git verify-tag web-{version}")).ok().says(&good);
        site.run("git verify-commit origin/main").ok().says(&good);
    }
    site.run("git -C ../remote.git fsck --strict").ok();
}

#[test]
fn a_signed_tag_needs_one_approver_who_is_not_the_owner_of_its_key() {
    let mut site = Site::new(&["prod: approval"]);
    require_signatures(&mut site.world);
    // The name in the tag is `test`, and only the list of signers says whose key it is.
    let signers = format!("\"ann (token),ann@example.com\" {}", public_key(&site, "ann"));
    fs::write(site.home().join("signers"), signers).unwrap();
    site.write("stages/prod/stage.yaml", "separateApprover: true\n");
    site.push();
    site.start();
    site.git("tag -s -m signed web-1");
    site.git("push -q origin web-1");
    site.await_run("prod delivery 1", "waitingForApproval");
    let [ann, bob] =
        ["ann", "bob"].map(|name| site.towpath(&format!("token create {name} --role approver")).ok().stdout);
    site.towpath_as(&ann, "approve web 1 --stage prod").fails().says("other than the version's publisher");
    site.towpath_as(&bob, "approve web 1 --stage prod").ok();
    site.await_run("prod delivery 1", "pass");
}

#[test]
fn a_server_keeps_the_last_signed_state_and_delivers_only_signed_tags() {
    let mut site = Site::new(&["dev: deployment"]);
    require_signatures(&mut site.world);
    site.service("other", &[config_map("other", "one")]);
    site.push();
    site.flags += " --signing-key ../bot";
    site.start();
    site.tag("1.0.0");
    site.server().await_log("not delivered: the tag web-1.0.0 is not signed");
    site.towpath("deploy web 1.0.0").fails().says("the tag web-1.0.0 is not signed");
    site.git("tag -f -s -m signed web-1.0.0");
    site.git("push -q -f origin web-1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    site.pull();
    site.run("git verify-commit HEAD").ok().says("bot@example.com");

    site.manifests("web", &[config_map("web", "1.1.0")]);
    site.push();
    site.towpath(&format!("publish web 1.1.0 {} --no-deliver --signing-key ../bot", site.url)).ok();
    site.pull();
    // The server reads no tag once the head is refused, so it has to see this one first.
    site.push();
    site.server().await_log(&format!("commit={:.10}", site.git("rev-parse HEAD")));
    site.remove_service("other");
    sign_as(&site, "eve");
    site.push();
    site.server().await_log("which is not an allowed signer");
    let before = site.subjects();
    site.towpath(
        "publish web 1.2.0 --server TOWPATH"
            .replace("TOWPATH", &format!("http://{}", site.server().address()))
            .as_str(),
    )
    .fails()
    .says("not an allowed signer");
    site.kubectl("delete configmap other").ok();
    eventually("the last good state is repaired", || site.has("configmap/other"));
    site.towpath("deploy web 1.1.0").ok();
    eventually("the deployment waits for a signer", || {
        site.runs("--version 1.1.0")[0].to_string().contains("not an allowed signer")
    });
    assert_eq!((site.subjects(), site.live("dev")), (before, "1.0.0".into()));

    allow(&site, &["ann", "bot", "eve"]);
    eventually("the new list counts", || !site.has("configmap/other"));
    site.await_run("dev delivery 1.1.0", "pass");
}

#[test]
fn a_preview_needs_a_signed_commit() {
    let mut shop = Forged::new(&["dev: deployment"], |site| {
        site.pin("dev", "web", "HEAD");
        site.write("project.yaml", "previews: {like: dev}\n");
    });
    require_signatures(&mut shop.world);
    shop.push();
    shop.start();
    sign_as(&shop, "eve");
    let number = shop.propose("change", || shop.manifests("web", &[config_map("web", "new")]));
    shop.call("POST labels", serde_json::json!({"name": "preview", "color": "#00aabb"}));
    shop.call(&format!("POST issues/{number}/labels"), serde_json::json!({"labels": ["preview"]}));
    assert!(shop.await_comment(number, "which is not an allowed signer").contains("+  value: new"));
    assert!(!shop.has(&format!("namespace/PROJECT-pr-{number}")));
    sign_as(&shop, "ann");
    shop.amend("change", || ());
    eventually("the preview runs", || shop.live(&format!("pr-{number}")) == "new");
}
