//! Tests real shipyards, charts and manifests, which are read in place from a corpus beside the checkout.

use std::fs;

use crate::support::*;

#[test]
fn every_shipyard_that_keptn_accepts_loads_and_the_old_format_is_named() {
    let Some(folder) = corpus("shipyards") else { return };
    let world = World::with_no_cluster();
    let notes = fs::read_to_string(folder.join("NOTES.tsv")).unwrap();
    let rows: Vec<Vec<&str>> = notes.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    assert!(rows.len() > 40);
    for row in rows {
        fs::write(world.path("shipyard.yaml"), fs::read(folder.join(row[0])).unwrap()).unwrap();
        let validated = world.towpath("validate");
        assert_eq!(validated.code, Some(i32::from(row[1] != "-")), "{}: {}", row[0], validated.all());
        assert_eq!(
            validated.stderr.contains("names no sequence"),
            row[2].contains("dangling-trigger"),
            "{}: {}",
            row[0],
            validated.all()
        );
    }
    for old in fs::read_dir(folder.join("0.1")).unwrap() {
        fs::write(world.path("shipyard.yaml"), fs::read(old.unwrap().path()).unwrap()).unwrap();
        world.towpath("validate").fails().says("Keptn's 0.1 format");
    }
}

/// This test uses the control plane that has no node, since the corpus's images cannot be pulled.
#[test]
#[ignore = "long"]
fn real_charts_and_manifests_sync_and_then_show_no_change() {
    let Some(folder) = corpus("manifests") else { return };
    let second = Second::take();
    let world = second.world();
    world.copy_in(&folder, "../corpus");
    let sources = [
        "argo-cd/test/e2e/testdata/guestbook",
        "argo-cd/test/e2e/testdata/helm",
        "argo-cd/test/e2e/testdata/kustomize",
        "keptn-examples/onboarding-carts/carts",
        "keptn-examples/onboarding-carts/carts-db",
        "keptn-examples/quickstart/demo/helm/helloservice",
        "keptn-examples/simplenodeservice/keptn/charts",
        "keptn-examples/unleash-server/unleash",
        "keptn-examples/unleash-server/unleash-db",
        "kube-prometheus/manifests",
        "microservices-demo/helm-chart",
        "microservices-demo/kubernetes-manifests",
        "microservices-demo/kustomize",
        "podinfo/charts",
        "podinfo/kustomize",
    ];
    for (number, source) in sources.iter().enumerate() {
        world.write(
            &format!("services/s{number}/metadata.yaml"),
            &format!("source: {{path: corpus/{source}}}\nnamespace: PROJECT-{number}"),
        );
        world.pin("dev", &format!("s{number}"), "HEAD");
    }
    // With no Pod behind it, this would break discovery for the other tests on that cluster.
    world.write(
        "stages/dev/s9/patches/no-aggregation.yaml",
        "kind: APIService\nmetadata: {name: v1beta1.metrics.k8s.io}\n$patch: delete",
    );
    world.towpath("validate").ok();
    world.towpath("plan").ok();
    let created = world.towpath("sync -o json").ok().json()["changes"].as_array().unwrap().len();
    assert!(created > 200, "{created}");
    world.assert_nothing_to_do();
}
