//! Tests publishing a version from a clone, from a folder or a ZIP, and through a server.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::json;

use crate::support::*;

fn file_at_tag(site: &Site, tag: &str, path: &str) -> String {
    site.run(&format!("git -C ../remote.git show {tag}:.keptn/services/{path}")).ok().stdout
}

fn zip(site: &Site, files: &[(&str, &[u8])]) -> String {
    let path: PathBuf = site.home().join("upload.zip");
    let mut writer = zip::ZipWriter::new(fs::File::create(&path).unwrap());
    for (name, content) in files {
        writer.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap();
    path.display().to_string()
}

#[test]
fn only_the_services_folder_is_published_and_a_version_never_changes() {
    let site = Site::new(&["dev: deployment"]);
    fs::write(site.repository().join(".git/info/exclude"), "*.secret\n").unwrap();
    site.write("services/web/notes.secret", "private");
    site.write("base/values.yaml", "unrelated: true\n");
    site.manifests("web", &[config_map("web", "1")]);
    site.towpath("publish web 1.10").ok().says("Published web 1.10: tag web-1.10").omits("warning");
    assert_eq!(file_at_tag(&site, "web-1.10", "web/metadata.yaml"), "version: \"1.10\"\n");
    assert_eq!(site.pushed("base/values.yaml"), "");
    assert_eq!(site.pushed("services/web/notes.secret"), "");
    assert_eq!(site.git("status --porcelain --branch"), "## main...origin/main\n?? .keptn/base/");
    assert_eq!(site.git("describe"), "web-1.10");

    site.towpath("publish web 1.10").ok().says("published already");
    site.manifests("web", &[config_map("web", "2")]);
    site.towpath("publish web 1.10")
        .fails()
        .says("exists with other content, in .keptn/services/web/manifests/objects.yaml");
    site.manifests("web", &["kind: [".to_owned()]);
    site.towpath("publish web 1.11").fails().says("objects.yaml:1");
    site.towpath("publish wbe 1.11").fails().says("did you mean `web`?");
    site.towpath("publish web ../1").fails().says("not a valid version");
    assert_eq!(site.subjects().len(), 2);
    site.git("fsck --strict");
}

#[test]
fn running_it_again_after_a_refused_tag_finishes_the_job() {
    let site = Site::new(&["dev: deployment"]);
    let hook = install_hook(&site, "update", "case $1 in refs/tags/*) echo no tags today; exit 1;; esac");
    site.manifests("web", &[config_map("web", "1")]);
    site.towpath("publish web 1.0.0").fails().says("no tags today").says("the same command again");
    fs::remove_file(hook).unwrap();
    site.towpath("publish web 1.0.0").ok().says("Published");
    assert_eq!(site.subjects(), ["Publish web 1.0.0", "change"]);
    assert_eq!(site.git("status --porcelain --branch"), "## main...origin/main");
}

/// Makes the remote repository run a shell script as one of Git's hooks.
fn install_hook(site: &Site, name: &str, script: &str) -> PathBuf {
    let hook = site.home().join("remote.git/hooks").join(name);
    fs::write(&hook, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    hook
}

#[test]
fn a_publisher_that_loses_the_race_for_a_version_leaves_nothing_on_the_branch() {
    let site = Site::new(&["dev: deployment"]);
    let publish = |version: &str, value: &str| {
        let upload = zip(&site, &[("manifests/objects.yaml", config_map("web", value).as_bytes())]);
        site.towpath(&format!("publish web {version} {} --from {upload}", site.url))
    };
    let on_branch = || site.pushed("services/web/manifests/objects.yaml");

    // The first publisher is between its commit and its tag when the second arrives.
    let hook = install_hook(&site, "update", "case $1 in refs/tags/*) exit 1;; esac");
    publish("1.0.0", "first").fails();
    fs::remove_file(hook).unwrap();
    publish("1.0.0", "second").fails().says("another publisher has reserved web 1.0.0");
    assert_eq!(site.subjects(), ["Publish web 1.0.0", "change"]);
    publish("1.1.0", "newer").ok();
    publish("1.0.0", "first").ok();
    assert_eq!(file_at_tag(&site, "web-1.0.0", "web/manifests/objects.yaml"), config_map("web", "first"));
    assert_eq!(on_branch(), config_map("web", "newer"));

    // Someone tags the version by hand just after the publisher has moved the branch.
    install_hook(&site, "post-receive", "git tag web-2.0.0 web-1.0.0^{} || true");
    publish("2.0.0", "loser").fails().says("exists with other content").says("is reverted");
    assert_eq!(on_branch(), config_map("web", "newer"));
    assert_eq!(site.pushed("services/web/metadata.yaml"), "version: 1.1.0\n");
}

#[test]
fn a_clone_that_is_behind_undoes_nothing() {
    let site = Site::new(&["dev: deployment"]);
    site.write("services/web/manifests/more.yaml", &config_map("more", "theirs"));
    site.push();
    site.git("reset -q --hard HEAD~");
    site.manifests("web", &[config_map("web", "mine")]);
    site.towpath("publish web 1.0.0").fails().says("this clone lacks, in .keptn/services/web/manifests/more.yaml");
    site.pull();
    site.towpath("publish web 1.0.0").ok();
}

#[test]
fn images_and_values_are_edited_with_their_comments_kept() {
    let site = Site::new(&["dev: deployment"]);
    let values =
        "# The image.\r\nimage:\r\n  repository: example.com/shop # ours\r\n  tag: 1.0.0 # moves\r\nsize: 1\r\n";
    site.chart(
        "shop",
        values,
        &[config_map(
            "shop",
            "{{ .Values.image.repository }}:{{ .Values.image.tag }} {{ .Values.size }} {{ .Values.extra }}",
        )],
    );
    site.manifests("web", &[deployment("web", 0).replace("1.35", "1.35 # pinned")]);
    site.push();
    site.towpath("publish shop 1.10 --image example.com/shop:1.10 --set size=3 --set extra=1.10").ok();
    assert_eq!(
        file_at_tag(&site, "shop-1.10", "shop/helm/values.yaml"),
        values.replace("1.0.0", "\"1.10\"").replace("size: 1", "size: 3")
    );
    assert_eq!(site.rendered_values("--service shop"), json!({"shop": "example.com/shop:1.10 3 1.10"}));
    site.towpath("publish shop 1.11 --image example.com/shpo:1").fails().says("did you mean `example.com/shop`?");
    site.towpath("publish web 2 --set a=b").fails().says("only a Helm chart");
    site.towpath(&format!("publish web 2 {} --image busybox:1.36", site.url)).ok();
    assert!(file_at_tag(&site, "web-2", "web/manifests/objects.yaml").contains("image: busybox:1.36 # pinned\n"));
}

fn publish_twenty_at_once(site: &Site, url: &str) {
    std::thread::scope(|scope| {
        for number in 0..20 {
            scope.spawn(move || {
                let folder = site.home().join(format!("build-{number}"));
                let service = ["web", "api"][number % 2];
                let manifests = folder.join("manifests");
                fs::create_dir_all(&manifests).unwrap();
                fs::write(manifests.join("objects.yaml"), config_map(service, &format!("build {number}"))).unwrap();
                let mut publish =
                    site.command(&format!("towpath publish {service} 1.{number}.0 {url} --from {}", folder.display()));
                run(publish.env("TOWPATH_CACHE_DIR", site.home().join(format!("cache-{number}"))), "").ok();
            });
        }
    });
}

fn assert_all_landed(site: &Site) {
    assert_eq!(site.git("rev-list --count HEAD"), "21");
    for number in 0..20 {
        let service = ["web", "api"][number % 2];
        assert!(
            site.git(&format!("show {service}-1.{number}.0:.keptn/services/{service}/manifests/objects.yaml"))
                .contains(&format!("'build {number}'"))
        );
        site.git(&format!("merge-base --is-ancestor {service}-1.{number}.0 HEAD"));
    }
}

#[test]
fn twenty_publishers_at_once_all_land() {
    let site = Site::new(&["dev: deployment"]);
    publish_twenty_at_once(&site, &site.url);
    site.git("pull -q --tags");
    assert_all_landed(&site);
}

#[test]
#[ignore = "long"]
fn twenty_publishers_at_once_all_land_on_gitea() {
    let mut site = Site::new(&["dev: deployment"]);
    let gitea = Gitea::new();
    gitea.push(&site);
    gitea.authorise(&mut site.world);
    publish_twenty_at_once(&site, &gitea.url());
    gitea.pull(&site);
    assert_all_landed(&site);
}

#[test]
fn an_upload_writes_only_its_own_service_and_is_bounded() {
    let mut site = Site::new(&["dev: deployment"]);
    site.flags = format!("--interval 1h --allow-source file://{}/apps", site.home().display());
    site.start();
    let through = format!("--server http://{}", site.server().address());
    let own = config_map("web", "zipped");
    let other = config_map("other", "1");
    let upload = zip(
        &site,
        &[
            ("app/.keptn/services/web/manifests/a.yaml", own.as_bytes()),
            ("app/.keptn/services/other/manifests/a.yaml", other.as_bytes()),
            ("app/.keptn/stages/dev/web/metadata.yaml", b"version: HEAD"),
        ],
    );
    let form = |upload: &str| format!("-H x-token:{TOKEN} -F service=web -F version=1.0.0 -F config=@{upload}");
    site.curl(&form(&upload), "/api/v1/projects/PROJECT/config", "")
        .says("\n200")
        .says("and not services/other/manifests/a.yaml");
    site.await_run("dev delivery 1.0.0", "pass");
    assert_eq!(site.live("dev"), json!("zipped"));
    assert_eq!(site.pushed("services/other/manifests/a.yaml"), "");
    site.towpath(&format!("publish web 1.0.0 {through} --from {upload}")).ok().says("published already");

    let escaping = zip(&site, &[(".keptn/services/web/../../shipyard.yaml", b"")]);
    site.curl(&form(&escaping), "/api/v1/projects/PROJECT/config", "").says("\n422").says("leaves its folder");
    let bomb = zip(&site, &[(".keptn/services/web/big", &vec![0; 65 << 20])]);
    site.curl(&form(&bomb), "/api/v1/projects/PROJECT/config", "").says("\n422").says("64 MiB unpacked");

    site.git("clone -q . ../apps/web");
    site.towpath(&format!(
        "publish web 2.0.0 {through} --no-deliver --from file://{}/apps/web#main",
        site.home().display()
    ))
    .ok();
    site.towpath(&format!("publish web 2.0.1 {through} --from file://{}/apps/../remote.git", site.home().display()))
        .fails()
        .says("--allow-source");
    assert_eq!(site.runs("").len(), 1);
    site.towpath("deploy web 2.0.0 --wait").ok();
    assert_eq!(site.live("dev"), "0");
}

#[test]
fn a_stale_or_shallow_clone_reverts_nobody() {
    let mut site = Site::new(&["dev: deployment"]);
    site.manifests("web", &[deployment("web", 1)]);
    site.push();
    site.manifests("web", &[deployment("web", 9)]);
    site.towpath("publish web 1.0").ok();
    site.git("reset -q --hard HEAD~");
    site.flags = "--interval 1h".to_owned();
    site.start();
    site.towpath(&format!("publish web 1.1 --no-deliver --server {}", site.server().address()))
        .fails()
        .says("this clone lacks");
    site.towpath("publish web 1.1 --no-deliver --image busybox:2").ok();
    assert_eq!(file_at_tag(&site, "web-1.1", "web/manifests/objects.yaml"), deployment("web", 9).replace("1.35", "2"));

    site.git("checkout -q -b side HEAD~2");
    site.commit();
    site.towpath("publish web 1.2").fails().says("not the remote's default branch");
    site.git("push -q origin side");
    site.git(&format!("clone -q --depth 1 -b side {} ../shallow", site.url));
    site.git("-C ../shallow checkout -q --detach");
    site.towpath("publish web 1.2 ../shallow").fails().says("shares no commit");
    site.towpath("publish web 1.2 --no-deliver --rev side").ok();
}

#[test]
fn files_are_published_as_git_would_store_them() {
    let site = Site::new(&["dev: deployment"]);
    site.write("../.gitattributes", "*.key filter=crypt\n*.yaml text\n");
    site.git("config filter.crypt.clean base64");
    site.write("services/web/a.key", "hunter2");
    site.manifests("web", &[config_map("web", "1").replace('\n', "\r\n")]);
    site.towpath("publish web 1").fails().says("through a filter");
    site.git("add .keptn/services/web/a.key");
    site.towpath("publish web 1").ok();
    assert_eq!(
        [file_at_tag(&site, "web-1", "web/a.key"), file_at_tag(&site, "web-1", "web/manifests/objects.yaml")],
        ["aHVudGVyMg==\n".to_owned(), config_map("web", "1")]
    );
    assert_eq!(site.read("services/web/a.key"), "hunter2");
}

#[test]
fn an_image_that_a_layer_overrides_is_not_published_in_silence() {
    let site = Site::new(&["dev: deployment", "production: deployment"]);
    site.chart(
        "shop",
        "image: {repository: shop, tag: '1'}\n",
        &[config_map("shop", "{{ .Values.image.repository }}:{{ .Values.image.tag }}")],
    );
    site.write("services/shop/values.yaml", "image: {tag: '1'}\n");
    site.write("stages/production/shop/values.yaml", "image: {tag: '1'}\n");
    site.push();
    site.towpath("publish shop 2 --image shop:2").ok().says("shop:2 would not run in production\n");
    site.towpath("publish shop 3 --set image.tag=20261225 --set image.tga=1").ok().says("no default for `image.tga`");
    assert_eq!(site.rendered_values("--stage dev"), json!({"shop": "shop:20261225"}));
    site.write("stages/dev/values.yaml", "image: {tag: '1'}\n");
    site.push();
    site.towpath("publish shop 4 --image shop:4").fails();
}

#[test]
fn files_from_elsewhere_take_along_no_more_than_a_service_has_and_reach_no_others() {
    let site = Site::new(&["dev: deployment"]);
    site.write("services/web/metadata.yaml", "stages: [dev]\n");
    site.objective("vector(1)");
    site.push();
    let upload = zip(&site, &[("manifests/a.yaml", config_map("web", "1").as_bytes()), (".env", b"TOKEN=1")]);
    site.towpath(&format!("publish web 1 --from {upload}"))
        .ok()
        .says("and not .env")
        .says("lacks what the service had: prometheus/sli.yaml, slo.yaml");
    assert_eq!(file_at_tag(&site, "web-1", "web/metadata.yaml"), "stages: [dev]\nversion: \"1\"\n");
    let upload = zip(&site, &[("metadata.yaml", b"source: {path: deploy/other}")]);
    site.towpath(&format!("publish web 2 --from {upload}")).fails().says("not the service's");
}

#[test]
fn an_edit_to_a_shared_module_must_be_pushed_before_it_is_published() {
    let site = Site::new(&["dev: deployment"]);
    site.write("services/db/terraform/main.tf", "module \"shared\" {\n  source = \"../../../../modules/shared\"\n}\n");
    let edit_module =
        |value: &str| site.write("../modules/shared/main.tf", &format!("output \"it\" {{ value = \"{value}\" }}\n"));
    edit_module("one");
    site.push();
    site.towpath("publish db 1.0.0").ok();

    edit_module("two");
    site.towpath("publish db 1.1.0").fails().says("modules/shared/main.tf").says("push them first");
    site.commit();
    site.towpath("publish db 1.1.0").fails().says("push them first");
    site.git("push -q");
    site.write("../modules/shared/terraform.tfstate", "{}");
    site.towpath("publish db 1.1.0").ok().says("Published");
    assert!(site.git("show db-1.1.0:modules/shared/main.tf").contains("two"));
    site.towpath("publish db 1.1.0").ok().says("published already");

    edit_module("three");
    site.push();
    site.towpath("publish db 1.1.0").fails().says("exists with other content, in modules/shared/main.tf");
}
