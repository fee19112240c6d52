//! Tests reading repositories from disk and from a real Gitea.

use std::fs;

use serde_json::json;

use crate::support::*;

fn pushed() -> (World, Gitea) {
    let world = World::with_no_cluster();
    let gitea = Gitea::new();
    world.manifests("web", &[config_map("web", "tagged")]);
    world.commit();
    world.git("tag -a -m release web-1.0");
    world.manifests("web", &[config_map("web", "head")]);
    world.pin("dev", "web", "1.0");
    world.commit();
    gitea.push(&world);
    (world, gitea)
}

#[test]
fn a_folder_is_read_as_it_is_and_rev_reads_a_commit() {
    let world = World::with_no_cluster();
    world.service("web", &[config_map("web", "first")]);
    assert_eq!(world.rendered_values(""), json!({"web": "first"}));
    world.towpath("render --rev main").fails().says("no branch, tag or commit `main`");
    let plain = tempfile::tempdir().unwrap();
    world.towpath(&format!("render {} --rev main", plain.path().display())).fails().says("run `git init`");
    let first = world.commit();
    world.service("web", &[config_map("web", "second")]);
    world.commit();
    world.service("web", &[config_map("web", "unsaved")]);
    let url = format!("file://{}", world.repository().display());
    for (arguments, value) in [
        ("", "unsaved"),
        ("--rev main", "second"),
        (&format!("--rev {first:.8}"), "first"),
        (&url, "second"),
        (&format!("{url} --rev {first}"), "first"),
    ] {
        assert_eq!(world.rendered_values(arguments)["web"], value, "{arguments}");
    }
    world.remove("../.git");
    assert_eq!(world.rendered_values("")["web"], "unsaved");
}

#[test]
fn a_branch_and_a_tag_of_one_name_are_told_apart() {
    let world = World::with_no_cluster();
    world.manifests("web", &[config_map("web", "tag")]);
    world.release("web-1");
    world.git("checkout -q -b web-1");
    world.manifests("web", &[config_map("web", "branch")]);
    world.pin("dev", "web", "1");
    world.write("stages/dev/web/manifests/extra.yaml", &config_map("extra", "branch"));
    world.commit();
    world.git("checkout -q main");
    for repository in [".".to_owned(), format!("file://{}", world.repository().display())] {
        assert_eq!(
            world.rendered_values(&format!("{repository} --rev web-1")),
            json!({"web": "tag", "extra": "branch"})
        );
    }
}

#[test]
fn a_shallow_checkout_says_which_tag_to_fetch() {
    let (world, _) = pushed();
    world.git("clone -q --depth 1 --no-local --no-tags . ../shallow");
    world.towpath("validate ../shallow").fails().says("git fetch --depth 1 origin tag web-1.0");
    world.git("-C ../shallow fetch -q --depth 1 origin tag web-1.0");
    assert_eq!(world.rendered_values("../shallow")["web"], "tagged");
}

#[test]
fn an_empty_repository_is_an_error() {
    let mut world = World::with_no_cluster();
    let gitea = Gitea::new();
    gitea.authorise(&mut world);
    gitea.curl(&world, "-d name=PROJECT", "/api/v1/user/repos");
    world.git("init -q --bare ../empty.git");
    for repository in [gitea.url(), format!("file://{}/empty.git", world.home().display()), "../empty.git".to_owned()] {
        world.towpath(&format!("render {repository}")).fails().says("the repository is empty");
    }
}

#[test]
fn https_takes_a_private_ca_and_a_token_and_follows_a_forced_push() {
    let (mut world, gitea) = pushed();
    world.towpath(&format!("render {}", gitea.url())).fails().says("TOWPATH_GIT_CA");
    world.set("SSL_CERT_FILE", &gitea.authority);
    world.towpath(&format!("render {}", gitea.url())).fails().says("TOWPATH_GIT_TOKEN");
    world.set("SSL_CERT_FILE", "/dev/null");
    world.set("TOWPATH_GIT_CA", &gitea.authority);
    world.towpath(&format!("render {}", gitea.url())).fails().says("TOWPATH_GIT_TOKEN");
    let with_password = |password: &str| gitea.url().replace("://", &format!("://{}:{password}@", gitea.user));
    world
        .towpath(&format!("render {}", with_password("wrong-password")))
        .fails()
        .says("cannot fetch")
        .omits("wrong-password");
    assert_eq!(world.rendered_values(&with_password(&gitea.token))["web"], "tagged");
    world.set("TOWPATH_GIT_TOKEN", &gitea.token);
    assert_eq!(world.rendered_values(&gitea.url())["web"], "tagged");

    world.pin("dev", "web", "HEAD");
    world.git("commit -q -a --amend -m rewritten");
    gitea.push(&world);
    assert_eq!(world.rendered_values(&gitea.url())["web"], "head");
    world.run(&format!("grep -r {} {}/.cache", gitea.token, world.home().display())).exits(1);
}

#[test]
fn https_uses_gits_credential_helper_and_ca_setting() {
    let (world, gitea) = pushed();
    fs::write(
        world.home().join(".git-credentials"),
        format!("https://{}:{}@{}\n", gitea.user, gitea.token, gitea.host),
    )
    .unwrap();
    world.git("config --global credential.helper store");
    world.git(&format!("config --global http.sslCAInfo {}", gitea.authority));
    assert_eq!(world.rendered_values(&gitea.url())["web"], "tagged");
}

#[test]
fn ssh_checks_known_hosts_and_takes_a_key_or_an_agent() {
    let (mut world, gitea) = pushed();
    let url = format!("{}/{}/PROJECT.git", setting("TOWPATH_TEST_GITEA_SSH"), gitea.user);
    let key = setting("TOWPATH_TEST_GITEA_SSH_KEY");
    world.towpath(&format!("render {url}")).fails().says("known_hosts");
    fs::create_dir(world.home().join(".ssh")).unwrap();
    fs::copy(setting("TOWPATH_TEST_GITEA_KNOWN_HOSTS"), world.home().join(".ssh/known_hosts")).unwrap();
    world.towpath(&format!("render {url}")).fails().says("TOWPATH_GIT_SSH_KEY");
    run(world.command(&format!("towpath render {url}")).env("TOWPATH_GIT_SSH_KEY", &key), "").ok().says("tagged");

    let socket = world.home().join("agent");
    let _agent = Background::start(&world, &format!("ssh-agent -D -a {}", socket.display()));
    world.set("SSH_AUTH_SOCK", &socket);
    eventually("the agent has the key", || world.run(&format!("ssh-add {key}")).code == Some(0));
    assert_eq!(world.rendered_values(&url)["web"], "tagged");

    // An SSH agent that has no matching key must not hide the key files.
    world.run("ssh-add -D").ok();
    fs::copy(&key, world.home().join(".ssh/id_ed25519")).unwrap();
    assert_eq!(world.rendered_values(&url)["web"], "tagged");
}

#[test]
fn a_sparse_checkout_or_a_submodule_is_an_error_and_never_an_absence() {
    let world = World::with_no_cluster();
    world.service("web", &[config_map("web", "1")]);
    world.write("../other/README", "");
    world.commit();
    world.git("sparse-checkout set .keptn");
    assert_eq!(world.rendered_values("")["web"], "1");
    world.git("sparse-checkout set .keptn/services");
    world.towpath("render").fails().says("this checkout is sparse");
    assert_eq!(world.rendered_values("--rev HEAD")["web"], "1");

    world.git("sparse-checkout disable");
    world.write("services/web/manifests/vendored/a.yaml", &config_map("vendored", "1"));
    world.git("init -q .keptn/services/web/manifests/vendored");
    world.towpath("render").fails().says("it is a submodule");
}

#[test]
fn a_git_lfs_pointer_fails_the_service_that_reads_it_and_deletes_nothing() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 12345\n", "a".repeat(64));
    let world = World::new();
    world.service("plain", &[config_map("plain", "1")]);
    world.service("pinned", &[config_map("pinned", "1")]);
    world.chart("chart", "", &[config_map("chart", "1")]);
    world.write("services/layers/kustomize/kustomization.yaml", "configMapGenerator: [{name: layers, files: [a.bin]}]");
    world.write("services/layers/kustomize/a.bin", "1");
    world.pin("dev", "layers", "HEAD");
    world.service("other", &[config_map("other", "1")]);
    world.commit();
    world.sync();
    let before = world.kubectl("get configmaps -o name").ok().stdout;

    let files = [
        "services/plain/manifests/objects.yaml",
        "stages/dev/pinned/metadata.yaml",
        "services/chart/helm/files/model.bin",
        "services/layers/kustomize/a.bin",
    ];
    for file in files.into_iter().chain(["services/other/manifests/diagram.png"]) {
        world.write(file, &pointer);
    }
    world.service("other", &[config_map("other", "2")]);
    world.write("stages/dev/stray.yaml", "kind: NetworkPolicy");
    world.commit();
    for revision in ["", "--rev HEAD"] {
        let synced = world.towpath(&format!("sync {revision}")).fails().says("Git LFS pointer").omits("diagram.png");
        for file in files {
            assert!(synced.all().contains(file), "{file} is not named:\n{}", synced.all());
        }
    }
    assert_eq!(world.kubectl("get configmaps -o name").ok().stdout, before);
    assert_eq!(world.value("other"), "2");
    world.towpath("validate").fails().says("nothing reads this file");

    let template = object("v1", "Secret", "inner", "data: {model.bin: {{ .Files.Get `model.bin` | b64enc }} }");
    world.write("../inner/Chart.yaml", "apiVersion: v2\nname: inner\nversion: 0.1.0\n");
    world.write("../inner/templates/secret.yaml", &template);
    world.write("../inner/model.bin", &pointer);
    world.remove("services/chart/helm/files");
    world.run("helm package inner -d .keptn/services/chart/helm/charts").ok();
    world.towpath("sync --service chart").fails().says("`model.bin` in Secret").says("Git LFS pointer");
}
