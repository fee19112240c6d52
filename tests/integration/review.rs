//! Tests `plan --base`, which shows what merging a branch would do.

use serde_json::json;

use crate::support::*;

/// Writes a project in which `web` follows the head in `dev` and `qa`, and `carts` is pinned in both.
fn shop(world: &World) {
    world.stages(&["dev", "qa"]);
    world.manifests(
        "web",
        &[config_map("web", "one"), secret("web", "password: hunter2-old"), volume_claim("data", "none")],
    );
    world.manifests("carts", &[config_map("carts", "one")]);
    world.release("carts-1.0");
    for stage in ["dev", "qa"] {
        world.pin(stage, "web", "HEAD");
        world.pin(stage, "carts", "1.0");
    }
    world.commit();
}

#[test]
fn a_branch_that_is_behind_shows_only_its_own_changes_and_a_conflict_says_so() {
    let world = World::with_no_cluster();
    shop(&world);
    world.branch("clash", || world.pin("qa", "carts", "HEAD"));
    world.branch("edit", || world.write("services/web/manifests/more.yaml", &config_map("more", "mine")));
    world.git("checkout -q main");
    world.manifests("carts", &[config_map("carts", "theirs")]);
    world.release("carts-1.1");
    world.pin("qa", "carts", "1.1");
    world.commit();

    world.git("checkout -q edit");
    world.write("services/web/manifests/draft.yaml", &config_map("draft", "uncommitted"));
    let objects = world.git("count-objects");
    let plan = world.towpath("plan --base main --offline --exit-code").exits(3).says("Plan: 4 to create.");
    plan.says("value: mine").says("value: uncommitted").omits("carts");
    assert_eq!((world.git("count-objects"), world.git("status --short").lines().count()), (objects, 1));
    world.towpath("plan --base main --offline --rev edit --stage qa").ok().says("Plan: 1 to create.");
    world.towpath("plan --base main --offline --rev main --exit-code").ok().says("No changes.");
    let clash = world.towpath("plan --base main --offline --rev clash -o markdown").fails();
    clash.says("it conflicts with its base").says("`.keptn/stages/qa/carts/metadata.yaml`");
    world.towpath("plan --base mian --offline").fails().says("no branch, tag or commit `mian`");
    world.towpath("plan --base main").fails().says("--offline");
    world.towpath("render -o markdown").exits(2);

    world.git(&format!(
        "clone -q --depth 1 --no-single-branch -b edit file://{} ../shallow",
        world.repository().display()
    ));
    world.towpath("plan ../shallow --base main --offline").fails().says("git fetch --unshallow");
}

#[test]
fn the_summary_has_versions_stages_pools_deletions_and_holds_and_a_diff_appears_once() {
    let world = World::with_no_cluster();
    let class = |sizes| {
        custom_resource(
            "ClusterClass",
            "name: small",
            &format!("terraformModuleGitRepository: 'https://example.com/m.git', {sizes}"),
        )
    };
    world.write("cluster-classes/small.yaml", &class("minimumAvailable: 1, maximum: 3"));
    world.service("idle", &[config_map("idle", "one")]);
    world.release("idle-1");
    world.pin("dev", "idle", "1");
    shop(&world);
    world.manifests("carts", &[config_map("carts", "two")]);
    world.release("carts-1.1");
    world.branch("change", || {
        world.stages(&["dev", "qa", "eu"]);
        world.pin("qa", "carts", "1.1");
        world.manifests("idle", &[config_map("idle", "two")]);
        world.manifests("web", &[config_map("web", "hunter2-new"), secret("web", "password: hunter2-new")]);
        world.write("cluster-classes/small.yaml", &class("minimumAvailable: 2, maximum: 5"));
    });
    let text = world.towpath("plan --base main --offline -o markdown").ok().omits("hunter2").stdout;
    let (summary, details) = text.split_once("<details>").unwrap();
    for line in [
        "- `carts` `1.0` → `1.1`: 1 to update",
        "**Stage `eu`** is added",
        "`small` is resized from 1 ready and at most 3 to 2 ready and at most 5",
        "- **delete** `PersistentVolumeClaim PROJECT-qa/data`",
        "- **hold** expected: `deleting PersistentVolumeClaim PROJECT-dev/data destroys the data on its volume`",
        "`idle`: all its stages are pinned (`dev` at `1`)",
    ] {
        assert!(summary.contains(&world.fill(line)), "{line} is not in {summary}");
    }
    assert_eq!(details.matches("<code>Secret web</code> in <code>dev</code>, <code>qa</code>").count(), 1, "{details}");
    assert_eq!(details.matches("+  password: \"*** (new)\"").count(), 1);

    world.git("checkout -q main");
    world.stages(&["dev"]);
    world
        .towpath("plan --base main --offline -o markdown")
        .ok()
        .says("**Stage `qa` is removed**")
        .says("looks like a typo");
}

#[test]
fn a_huge_plan_drops_detail_and_hostile_text_stays_in_its_block() {
    let world = World::with_no_cluster();
    shop(&world);
    let hostile = "\"```\\n</details>\\n@admin\\r```\\n/merge\\n````\"";
    world.write(
        "services/web/manifests/text.yaml",
        &object("v1", "ConfigMap", "'a`@admin<b>'", &format!("data: {{text: {hostile}}}")),
    );
    let text = world.towpath("plan --base main --offline -o markdown").ok().stdout;
    let (before, rest) = text.split_once("\n`````diff\n").unwrap();
    let (inside, after) = rest.split_once("\n`````\n").unwrap();
    assert!(inside.contains("@admin") && inside.lines().all(|line| line.starts_with(['+', '@'])), "{inside}");
    assert!(
        !format!("{before}{after}").contains("@admin") && !text.contains(['\r']) && !before.contains("<b>"),
        "{text}"
    );

    let many: Vec<String> =
        (0..400).map(|number| config_map(&format!("big-{number}"), &format!("{number}").repeat(300))).collect();
    world.manifests("web", &many);
    let text = world
        .towpath("plan --base main --offline -o markdown")
        .ok()
        .says("802 to create")
        .says("Some detail is left out")
        .stdout;
    assert!(
        text.len() <= 65_536 && text.contains("<details>") && text.matches("- **delete**").count() == 6,
        "{}",
        text.len()
    );
    world.commit();
    world.manifests("web", &[config_map("web", "one")]);
    let text = world.towpath("plan --base main --offline -o markdown").ok().stdout;
    assert!(text.len() <= 65_536 && text.matches("- **delete**").count() == 800, "{text:.2000}");
}

#[test]
fn a_cluster_adds_its_verdict_its_holds_and_drift_apart() {
    let world = World::new();
    shop(&world);
    world.sync();
    world.kubectl(r#"patch configmap carts -p {"data":{"value":"by-hand"}}"#).ok();
    world.branch("change", || {
        world.manifests("web", &[config_map("web", "two"), secret("web", "password: hunter2-old")])
    });
    let plan = world.towpath("plan --base main -o json").ok().json();
    let names = |key: &str| {
        plan[key]
            .as_array()
            .unwrap()
            .iter()
            .map(|plan| format!("{}/{}", plan["stage"], plan["service"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (names("services"), names("drift")),
        (vec!["dev/web".to_owned(), "qa/web".to_owned()], vec!["dev/carts".to_owned()])
    );
    assert_eq!(plan["summary"]["objects"], json!({"update": 2, "delete": 2}));
    let hold = plan["services"][0]["holds"][0]["id"].as_str().unwrap();
    assert_eq!(world.towpath("plan --stage dev").hold("destroys the data"), hold);
    world
        .towpath("plan --base main -o markdown")
        .ok()
        .says(&format!("`towpath confirm {hold}`"))
        .says("Drift: <code>carts</code>");

    world.write("services/web/manifests/bad.yaml", &object("v1", "Service", "bad", "spec: {ports: [{port: 99999}]}"));
    world.towpath("plan --base main --offline").ok();
    world.towpath("plan --base main").fails().says("manifests/bad.yaml").says("99999");
    assert_eq!(world.value("web"), "one");
}

#[test]
fn terraforms_plan_is_in_the_same_review_and_its_drift_is_apart() {
    let yard = Yard::new();
    yard.write("services/db/terraform/main.tf", &format!("{MODULE}\nresource \"local_file\" \"other\" {{\n filename = \"${{var.things}}/other\"\n content = \"x\"\n}}\n"));
    let values = |name: &str| {
        yard.write(
            "services/db/values.yaml",
            &format!("{{things: {}, name: {name}, password: hunter2-{name}}}", yard.folder().display()),
        )
    };
    values("one");
    yard.pin("dev", "db", "HEAD");
    yard.service("web", &[config_map("web", "one")]);
    yard.commit();
    yard.sync();
    std::fs::remove_file(yard.folder().join("other")).unwrap();
    yard.branch("change", || {
        values("two");
        yard.manifests("web", &[config_map("web", "two")]);
    });
    yard.towpath("plan --base main --offline").ok().says("name: \"*** (new)\"").omits("hunter2").omits("Secret");
    let text = yard
        .towpath("plan --base main -o markdown")
        .ok()
        .omits("hunter2")
        .says("- **replace** `local_file.thing`")
        .says("+  value: two")
        .stdout;
    let (change, drift) = text.split_once("Drift: <code>db</code>: Terraform's plan").unwrap();
    assert!(
        drift.contains("+ create local_file.other")
            && !change.contains("local_file.other")
            && change.contains("**hold** until"),
        "{text}"
    );
    assert_eq!(yard.things(), ["one"]);
}

#[test]
fn the_examples_for_ci_are_valid() {
    let world = World::with_no_cluster();
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ci");
    world.run(&format!("actionlint {examples}/github.yml")).ok();
    for name in ["github", "gitlab"] {
        let text = std::fs::read_to_string(format!("{examples}/{name}.yml")).unwrap();
        serde_saphyr::from_str::<serde_json::Value>(&text).unwrap();
        let commands: Vec<&str> = text
            .lines()
            .filter_map(|line| Some(line.split_once("towpath plan")?.1.split(['>', '"']).next().unwrap()))
            .collect();
        assert!(commands.iter().any(|flags| flags.contains("--comment")));
        for flags in &commands {
            assert_ne!(world.towpath(&format!("plan {flags} --rev none")).code, Some(2), "{flags}");
        }
    }
}
