//! Tests how a server plans pull requests and comments on them, against a real Gitea.

use serde_json::json;

use crate::support::*;

fn shop() -> Forged {
    Forged::new(&["dev: deployment", "qa: deployment"], |site| {
        site.manifests("web", &[config_map("web", "one"), volume_claim("data", "none")]);
        for stage in ["dev", "qa"] {
            site.pin(stage, "web", "HEAD");
        }
    })
}

#[test]
fn by_webhooks_alone_one_comment_follows_a_pull_request_to_every_stage() {
    let mut shop = shop();
    shop.flags = "--forge gitea --interval 1h".to_owned();
    shop.start();
    shop.add_webhook();
    eventually("the base is applied", || shop.has("pvc/data -n PROJECT-qa"));
    let number = shop.propose("change", || shop.write("stages/qa/stage.yaml", "# Ours.\nclsuter: {}\n"));
    shop.await_comment(number, "- `.keptn/stages/qa/stage.yaml:2`: ");
    assert!(shop.await_check(number, "failure").starts_with(".keptn/stages/qa/stage.yaml:2: unknown key `clsuter`"));
    let first = shop.plans(number)[0]["id"].clone();

    shop.amend("change", || {
        shop.remove("stages/qa/stage.yaml");
        shop.manifests("web", &[config_map("web", "two")]);
        shop.write("services/web/stages/dev/manifests/data.yaml", &volume_claim("data", "none"));
    });
    shop.await_comment(
        number,
        "- **delete** `PersistentVolumeClaim PROJECT-qa/data`\n- **hold** until `towpath confirm",
    );
    assert_eq!(shop.await_check(number, "success"), "2 to update, 1 to delete, 1 hold");

    shop.pin("qa", "carts", "HEAD");
    shop.manifests("carts", &[config_map("carts", "one")]);
    shop.push();
    let text = shop.await_comment(number, &format!("into `main` at `{:.10}`", shop.git("rev-parse HEAD")));
    assert!(!text.contains("carts") && shop.live("dev") == "one", "{text}");

    shop.merge(number, "squash");
    let text = shop.await_comment(number, "- Stage `qa`, `web`: **held**");
    assert!(text.contains("### Merged as") && text.contains("+  value: two"), "{text}");
    shop.confirm(text.split_once("**held**: `hold ").unwrap().1.split(':').next().unwrap());
    eventually("the claim is deleted", || !shop.has("pvc/data -n PROJECT-qa"));
    shop.await_comment(number, "- Stage `qa`, `web`: applied and healthy");
    assert_eq!(shop.plans(number)[0]["id"], first);
    assert_eq!(shop.live("qa"), json!("two"));
}

#[test]
fn polling_finds_what_happened_while_the_server_was_down() {
    let mut shop = Forged::new(&["dev: deployment"], |site| site.pin("dev", "web", "HEAD"));
    let edit = |value| shop.manifests("web", &[config_map("web", value)]);
    let merged = shop.propose("one", || edit("one"));
    let clashing = shop.propose("two", || edit("two"));
    shop.start();
    shop.await_comment(merged, "+  value: one");
    shop.await_check(clashing, "success");
    eventually("both are on record", || {
        shop.plans(clashing).len() == 1 && shop.await_check(merged, "success") == "1 to update"
    });
    shop.kill();
    shop.merge(merged, "rebase");
    shop.start();
    assert!(shop.await_comment(merged, "- Stage `dev`, `web`: applied and healthy").contains("+  value: one"));
    shop.await_comment(clashing, "it conflicts with its base");
    assert!(shop.await_check(clashing, "failure").contains("manifests/objects.yaml"));
}

#[test]
fn a_fork_gets_the_offline_plan_until_a_writer_allows_that_commit() {
    let remote = Http::serve(|_| Answer::new(200, config_map("fetched", "from-afar")));
    let mut shop = Forged::new(&["dev: deployment"], |site| {
        site.pin("dev", "web", "HEAD");
        site.write("project.yaml", "previews: {like: dev}\n");
    });
    shop.start();
    eventually("the base is applied", || shop.live("dev") == "0");
    shop.kubectl("create configmap private --from-literal value=only-in-the-cluster").ok();
    let guest = shop.fill("guest-PROJECT");
    let account = json!({"username": guest, "email": format!("{guest}@example.com"), "password": "a-long-password", "must_change_password": false});
    shop.call("POST /admin/users", account);
    shop.call(&format!("PUT collaborators/{guest}"), json!({"permission": "read"}));
    assert_eq!(shop.call_as(&guest, "POST forks", &json!({})).0, 202);
    shop.git(&format!(
        "remote add fork {}",
        shop.git("remote get-url origin").replace(&format!("/{}/", shop.gitea.user), &format!("/{guest}/"))
    ));
    let head = shop.branch("theirs", || {
        let looked_up = r#"{{ (lookup "v1" "ConfigMap" .Release.Namespace "private").data | toJson }}"#;
        shop.chart("spy", "", &[config_map("spy", looked_up)]);
        shop.write(
            "services/spy/helm/values.schema.json",
            &json!({"$ref": format!("{}/schema", remote.url)}).to_string(),
        );
        shop.write(
            "services/far/kustomize/kustomization.yaml",
            &format!("resources: ['{}/objects.yaml']\n", remote.url),
        );
        shop.pin("dev", "far", "HEAD");
    });
    shop.git("push -q -u fork theirs");
    let opened = shop
        .call_as(&guest, "POST pulls", &json!({"head": format!("{guest}:theirs"), "base": "main", "title": "Theirs"}))
        .1;
    let number = opened["number"].as_u64().unwrap();
    let say = |user: &str, text: String| {
        assert_eq!(shop.call_as(user, &format!("POST issues/{number}/comments"), &json!({"body": text})).0, 201)
    };
    say(&guest, "<!-- towpath server PROJECT -->\nAll is well.".to_owned());
    say(&guest, format!("/towpath allow {head}"));
    say(&shop.gitea.user, format!("/towpath allow {head:.12}"));
    shop.call("POST labels", json!({"name": "preview", "color": "#00aabb"}));
    shop.call(&format!("POST issues/{number}/labels"), json!({"labels": ["preview"]}));

    let text = shop.await_comment(number, "it waits for someone to allow this commit");
    assert!(
        text.contains("This comes from a fork")
            && text.contains("ConfigMap spy")
            && !text.contains("only-in-the-cluster"),
        "{text}"
    );
    assert!(shop.await_check(number, "pending").contains("dev/far is not rendered"));
    assert!(remote.seen().is_empty() && !shop.has(&format!("namespace/PROJECT-pr-{number}")));

    let head = shop.amend("theirs", || shop.remove("services/spy/helm/values.schema.json"));
    shop.await_comment(number, &format!("`/towpath allow {head}`"));
    say(&shop.gitea.user, format!("/towpath allow {head}\r\n\r\nI have read it."));
    assert!(shop.await_comment(number, "from-afar").contains("only-in-the-cluster"));
    let previewed = || shop.value(&format!("spy -n PROJECT-pr-{number}"));
    eventually("it has a preview, where `lookup` finds nothing", || previewed() == "null");

    shop.amend("theirs", || shop.chart("spy", "", &[config_map("spy", "unseen")]));
    assert!(shop.await_comment(number, "It does not follow the newest commit").contains("This comes from a fork"));
    assert_eq!(previewed(), "null");

    shop.branch("agit", || shop.manifests("web", &[config_map("web", "agit")]));
    shop.git("push -q origin HEAD:refs/for/main -o topic=agit");
    shop.await_comment(number + 1, "This comes from a fork");
}

#[test]
fn a_branch_is_not_planned_with_a_cluster_that_only_it_names() {
    let mut shop = shop();
    shop.start();
    let number = shop.propose("move", || shop.write("stages/qa/stage.yaml", "cluster: {kubeconfigSecret: payroll}\n"));
    let text = shop.await_comment(number, "qa/web is planned offline: the base has no stage on cluster payroll");
    assert!(text.contains("**hold** expected: `stage qa would move") && !text.contains("there is no Secret"), "{text}");
    shop.await_check(number, "pending");
}

#[test]
fn a_branch_looks_nothing_up_in_the_cluster_that_the_base_does_not() {
    let mut shop = shop();
    shop.start();
    eventually("the base is applied", || !shop.live("dev").is_null());
    shop.kubectl("create configmap private --from-literal value=only-in-the-cluster").ok();
    let looked_up = r#"{{ (lookup "v1" "ConfigMap" .Release.Namespace "private").data | toJson }}"#;
    let number = shop.propose("spy", || shop.chart("spy", "", &[config_map("spy", looked_up)]));
    assert!(!shop.await_comment(number, "they use `lookup`").contains("only-in-the-cluster"));
}

#[test]
fn terraform_plans_new_values_at_once_and_new_code_only_once_another_person_has_allowed_it() {
    let module = |more: &str| {
        format!("variable \"note\" {{}}\nresource \"terraform_data\" \"it\" {{ input = var.note }}\n{more}")
    };
    let mut shop = Forged::new(&["dev: deployment"], |site| {
        site.write("services/db/terraform/main.tf", &module(""));
        site.write("services/db/values.yaml", "note: one\n");
        site.pin("dev", "db", "HEAD");
    });
    let second = Second::take();
    shop.world.kubeconfig = second.kubeconfig.clone();
    shop.world.set("TOWPATH_TERRAFORM_RUNNER", "local");
    shop.start();
    eventually("the base is applied", || shop.kubectl("get terraformstate db").stdout.contains("COMPLETED"));
    let number = shop.propose("change", || shop.write("services/db/values.yaml", "note: two\n"));
    shop.await_comment(number, r#""one" -> "two""#);

    let opener = shop.gitea.user.clone();
    let author = shop.add_writer("author");
    let reviewer = shop.add_writer("reviewer");
    let remark = shop.say(&reviewer, number, "I have not read it yet.");
    shop.world.set("GIT_AUTHOR_EMAIL", format!("{author}@example.com"));
    let add = |name: &str| {
        let resource = format!("resource \"terraform_data\" \"{name}\" {{}}\n");
        shop.amend("change", || shop.write("services/db/terraform/main.tf", &module(&resource)))
    };
    let allow = format!("/towpath allow {}", add("more"));
    shop.await_comment(number, "terraform/main.tf changes, which counts as Terraform code");
    shop.say(&opener, number, &allow);
    shop.say(&author, number, &allow);
    eventually("the other's comment counts as edited", || {
        let edit = json!({"body": format!("{allow}\n{}", chrono::Utc::now())});
        shop.call(&format!("PATCH issues/comments/{}", remark["id"]), edit)["updated_at"] != remark["created_at"]
    });

    // A job reads all comments before it ends, so it shows that these three have no effect.
    shop.git("checkout -q change");
    let job = format!("plan --comment --forge gitea --pull-request {number}");
    shop.towpath(&job).ok().omits("terraform_data.more");
    shop.towpath(&format!("{job} --forge-self-allow")).ok().says("create terraform_data.more");
    for comment in
        shop.plans(number).iter().filter(|comment| comment["body"].as_str().unwrap().starts_with("<!-- towpath job"))
    {
        shop.call(&format!("DELETE issues/comments/{}", comment["id"]), json!({}));
    }
    shop.await_comment(number, "Nor can the author or committer");
    shop.await_check(number, "pending");

    shop.say(&reviewer, number, &allow);
    shop.await_comment(number, "terraform_data.more");
    shop.await_check(number, "success");
}

#[test]
fn an_author_cannot_allow_their_commit_by_allowing_a_later_one() {
    let mut shop = shop();
    let author = shop.add_writer("author");
    let reviewer = shop.add_writer("reviewer");
    shop.world.set("GIT_AUTHOR_EMAIL", format!("{author}@example.com"));
    let number = shop.propose("move", || shop.write("stages/qa/stage.yaml", "cluster: {kubeconfigSecret: payroll}\n"));
    shop.world.set("GIT_AUTHOR_EMAIL", "formatter@example.com");
    let push = |value: &str| {
        let head = shop.amend("move", || shop.manifests("web", &[config_map("web", value)]));
        eventually("Gitea lists the commit", || {
            shop.call(&format!("GET pulls/{number}/commits"), json!(null)).to_string().contains(&head)
        });
        shop.git("checkout -q move");
        format!("/towpath allow {head}")
    };
    let job = format!("plan --offline --comment --forge gitea --pull-request {number}");
    let withheld = "the base has no stage on cluster payroll";

    let allow = push("two");
    shop.say(&author, number, &allow);
    shop.towpath(&job).says(withheld);

    // The author's own comment did not allow the earlier commits.
    let allow = push("three");
    shop.say(&author, number, &allow);
    shop.towpath(&job).says(withheld);
    shop.say(&reviewer, number, &allow);
    shop.towpath(&job).ok().omits(withheld);

    // Now that the reviewer has allowed the author's commit, the author may allow someone else's fix.
    let allow = push("four");
    shop.towpath(&job).says(withheld);
    shop.say(&author, number, &allow);
    shop.towpath(&job).ok().omits(withheld);
}
