//! Tests adding and removing stages.

use base64::Engine;
use serde_json::json;

use crate::support::*;

#[test]
fn adding_a_stage_rewires_the_triggers_and_removing_it_undoes_that() {
    let site = Site::new(&["dev: deployment", "production: approval, deployment, undo"]);
    let selector =
        "dev.delivery.finished\n              selector:\n                match:\n                  result: pass\n";
    let original = site.read("shipyard.yaml").replace("dev.delivery.finished\n", selector).replace('\n', "\r\n");
    site.write("shipyard.yaml", &original);
    site.write("stages/production/stage.yaml", "namespace: live\nquota: {cpu: 2} # enough\n");
    site.write("stages/production/web/metadata.yaml", "version: HEAD\nprevious: '0'\n");
    site.commit();

    site.towpath("stage add chaos --after dev").ok().says("The stages are dev, chaos, production.");
    let shipyard = site.read("shipyard.yaml").replace('\r', "");
    assert!(
        shipyard.contains("# Ours.") && shipyard.contains("- event: chaos.delivery.finished\n          tasks"),
        "{shipyard}"
    );
    assert!(shipyard.contains("- event: dev.delivery.finished\n          selector:"), "{shipyard}");
    assert!(site.read("stages/chaos/web/metadata.yaml").starts_with('#'));
    site.towpath("stage add eu --beside production --like production --cluster prod-eu").ok();
    site.towpath("stage add us --beside production --like production").ok();
    assert_eq!(site.read("stages/us/stage.yaml"), "quota: {cpu: 2} # enough\n");
    assert_eq!(site.read("stages/us/web/metadata.yaml"), "version: HEAD\n");
    assert!(site.read("stages/eu/stage.yaml").ends_with("cluster:\n  kubeconfigSecret: prod-eu\n"));
    assert_eq!(site.read("shipyard.yaml").matches("chaos.delivery.finished").count(), 3);
    assert!(site.read("shipyard.yaml").contains("event: eu.delivery.finished"));
    site.towpath("validate --strict").ok();

    site.towpath("stage add eu --after dev").fails().says("already");
    site.towpath("stage add qa --after dve").fails().says("did you mean `dev`?");
    site.towpath("stage add QA --after dev").fails().says("not a valid stage name");
    for stage in ["us", "eu", "chaos"] {
        site.towpath(&format!("stage remove {stage}")).ok();
    }
    assert_eq!(site.git("diff HEAD~6") + &site.git("status --porcelain"), "");
    site.towpath("stage remove dev").ok().says("A new tag starts in production.");
    site.towpath("stage remove production").fails().says("the only stage");
}

#[test]
fn a_stage_that_inherits_several_triggers_inherits_how_they_combine() {
    let world = World::with_no_cluster();
    let shipyard = "apiVersion: spec.keptn.sh/0.2.3
metadata: {name: PROJECT}
spec:
  stages:
    - {name: eu, sequences: [{name: delivery}]}
    - {name: us, sequences: [{name: delivery}]}
    - name: qa
      sequences:
        - name: delivery
          triggeredOn: [{event: eu.delivery.finished}, {event: us.delivery.finished}]
          waitFor: any
    - name: production
      sequences:
        - name: delivery
          triggeredOn:
            - event: qa.delivery.finished
";
    world.write("shipyard.yaml", shipyard);
    world.commit();
    world.towpath("stage remove qa").ok();
    let rewired = world.read("shipyard.yaml");
    assert!(rewired.ends_with("us.delivery.finished\n          waitFor: any\n"), "{rewired}");
}

#[test]
fn every_shipyard_in_the_corpus_gains_and_loses_a_stage() {
    let Some(corpus) = corpus("shipyards/0.2") else { return };
    let world = World::with_no_cluster();
    let mut tried = 0;
    for path in std::fs::read_dir(corpus).unwrap().map(|entry| entry.unwrap().path()) {
        std::fs::copy(&path, world.path("shipyard.yaml")).unwrap();
        world.run("chmod u+w .keptn/shipyard.yaml");
        world.commit();
        let before = world.towpath("project update --shipyard .keptn/shipyard.yaml -o json");
        if before.code == Some(0) {
            let first = before.json()["stages"][0].as_str().unwrap().to_owned();
            let events = || {
                let shipyard = world.read("shipyard.yaml");
                shipyard
                    .split_whitespace()
                    .filter(|word| word.contains(".finished"))
                    .map(str::to_owned)
                    .collect::<Vec<_>>()
            };
            let triggers = events();
            let added = world.towpath(&format!("stage add added --after {first} -o json"));
            if added.stderr.contains("different selectors") {
                continue;
            }
            let added = added.ok().json();
            assert_eq!(added["firstStages"], before.json()["firstStages"], "{path:?}");
            let removed = world.towpath("stage remove added -o json").ok().json();
            assert_eq!(
                (&removed["stages"], &removed["firstStages"]),
                (&before.json()["stages"], &before.json()["firstStages"])
            );
            assert_eq!(events(), triggers, "{path:?}");
            tried += 1;
        }
    }
    assert!(tried > 20, "{tried}");
}

#[test]
fn a_removed_stage_keeps_its_history_and_continues_it_when_it_returns() {
    let site = Site::serving(&["dev: deployment", "qa: deployment, approval"]);
    site.tag("1.0.0");
    site.await_run("qa delivery 1.0.0", "waitingForApproval");
    let with_qa = site.read("shipyard.yaml");
    let update = |text: &str| site.api("PUT /api/v1/projects/PROJECT", &json!({"shipyard": text}));
    assert!(
        update(&with_qa.replace("name: qa", "name: qaa")).1["message"].as_str().unwrap().contains("looks like a typo")
    );
    assert!(
        update(&with_qa.replace(&site.project, "other")).1["message"].as_str().unwrap().contains("rename the project")
    );
    assert_eq!(update("spec: [").0, 422);

    site.pipeline(&["dev: deployment"]);
    site.towpath(&format!("project update --shipyard .keptn/shipyard.yaml --server {}", site.server().address()))
        .ok()
        .says("Removed stage qa");
    assert_eq!(site.await_run("qa delivery 1.0.0", "aborted")["message"], "stage qa was removed");
    assert_eq!((site.subjects()[0].as_str(), site.pin_of("qa").as_str()), ("Remove stage qa", ""));
    eventually("its objects are gone", || !site.has("configmap/web -n PROJECT-qa"));

    let body = json!({"name": site.project, "shipyard": base64::engine::general_purpose::STANDARD.encode(&with_qa)});
    let (code, updated) = site.api("PUT /api/controlPlane/v1/project", &body);
    assert_eq!((code, &updated["added"]), (201, &json!(["qa"])));
    site.towpath("deploy web 1.0.0 --stage qa").ok();
    assert_eq!(site.runs("--stage qa").len(), 2);
    assert_eq!(update(&with_qa).1["changed"], false);
}

#[test]
fn no_change_of_stages_drops_a_gate_or_uncommitted_work() {
    let site = Site::new(&["dev: deployment", "qa: deployment", "production: deployment"]);
    let original = site.read("shipyard.yaml");
    let selecting = |text: &str, stage: &str, result: &str| {
        let event = format!("- event: {stage}.delivery.finished\n");
        text.replace(&event, &format!("{event}              selector: {{match: {{result: {result}}}}}\n"))
    };
    site.write("shipyard.yaml", &selecting(&selecting(&original, "dev", "fail"), "qa", "pass"));
    site.commit();
    site.towpath("stage remove qa").fails().says("different results");
    site.write("shipyard.yaml", &selecting(&original, "dev", "pass").replace("qa.delivery", "dev.delivery"));
    site.commit();
    site.towpath("stage add chaos --after dev").fails().says("would lose its gate");

    site.write("stages/qa/notes.md", "not committed");
    site.towpath("stage remove qa").fails().says("stages/qa/notes.md").says("not committed");
    site.write("../new.yaml", &original.replace("triggeredOn", "triggerdOn"));
    site.towpath("project update --shipyard new.yaml").fails().says("every new tag would go straight to qa");
}
