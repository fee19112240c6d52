//! Tests that `kill -9` at any point, followed by another sync or a restart, ends as an undisturbed sync does.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }
}

/// Maps each object that exists to its service, its value and its wave.
type Model = BTreeMap<u64, (u64, u64, u64)>;

fn edit_randomly(model: &mut Model, random: &mut Random) {
    for _ in 0..1 + random.below(10) {
        let object = random.below(16);
        if random.below(4) == 0 {
            model.remove(&object);
        } else {
            let service = random.below(4);
            let value = random.below(3);
            let wave = random.below(3);
            model.insert(object, (service, value, wave));
        }
    }
}

fn write(world: &World, model: &Model) {
    world.write("stages/dev/stage.yaml", "");
    world.write("services/none", "");
    world.remove("services");
    world.remove("stages");
    for service in 0..4 {
        let own = model.iter().filter(|(_, (owner, ..))| *owner == service);
        let objects: Vec<String> = own
            .map(|(name, (_, value, wave))| {
                annotated(config_map(&format!("o{name}"), &value.to_string()), &format!("towpath.dev/wave: {wave}"))
            })
            .collect();
        if !objects.is_empty() {
            world.service(&format!("s{service}"), &objects);
        }
    }
}

fn live_objects(world: &World) -> Vec<Value> {
    world.get("configmaps --field-selector metadata.name!=kube-root-ca.crt")["items"]
        .as_array()
        .cloned()
        .unwrap_or_default()
}

/// Returns the objects and the records, without the fields that always differ between two projects.
fn state(world: &World) -> Value {
    let objects = live_objects(world).into_iter().map(|found| {
        json!([found["metadata"]["name"], found["metadata"]["labels"]["towpath.dev/service"], found["data"]])
    });
    let records = world.get("stagedservices -n towpath-system -l towpath.dev/project=PROJECT,towpath.dev/service!=");
    let records = records["items"].as_array().into_iter().flatten().map(|record| {
        let inventory = record["status"]["inventory"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| json!([entry["name"], entry["role"]]));
        json!([record["spec"]["service"], record["status"]["sync"], inventory.collect::<Vec<_>>()])
    });
    objects.chain(records).collect()
}

fn is_declared(model: &Model, object: &Value) -> bool {
    model.keys().any(|name| object["metadata"]["name"] == format!("o{name}"))
}

/// Asserts that nothing is orphaned, and that no object that Git still declares was ever deleted.
fn assert_kept(world: &World, model: &Model, survivors: &[Value], when: &str) {
    let now = live_objects(world);
    assert_eq!(now.len(), model.len(), "{when}");
    for survivor in survivors {
        let is_it = |found: &Value| found["metadata"]["uid"] == survivor["metadata"]["uid"];
        assert!(now.iter().any(is_it), "{when}: {} was replaced", survivor["metadata"]["name"]);
    }
}

/// Pushes commits faster than they are applied, some of them broken, and kills the server now and then.
fn commits_and_restarts(seed: u64, rounds: usize) {
    let world = World::new();
    let undisturbed = World::new();
    let mut random = Random(seed);
    let mut model = Model::new();
    world.commit();
    let start = || world.serve(&format!("file://{} --interval 100ms", world.repository().display()));
    let mut server = start();
    for round in 0..rounds {
        let mut survivors = live_objects(&world);
        for _ in 0..1 + random.below(5) {
            edit_randomly(&mut model, &mut random);
            survivors.retain(|found| is_declared(&model, found));
            write(&world, &model);
            world.stages(&[if random.below(6) == 0 { "dve" } else { "dev" }]);
            if random.below(3) == 0 {
                world.write(&format!("services/s{}/manifests/broken.yaml", random.below(4)), "kind: [");
            }
            world.commit();
            std::thread::sleep(Duration::from_millis(random.below(400)));
            if random.below(6) == 0 {
                drop(server);
                server = start();
            }
        }
        world.stages(&["dev"]);
        write(&world, &model);
        let commit = world.commit();
        write(&undisturbed, &model);
        undisturbed.sync();
        server.await_log(&format!("{commit:.10}"));
        let expected = state(&undisturbed);
        let when = format!("seed {seed}, round {round}");
        eventually(&format!("it equals an undisturbed sync, in {when}"), || state(&world) == expected);
        assert_kept(&world, &model, &survivors, &when);
    }
}

fn edits_and_kills(seed: u64, rounds: usize) {
    let killed = World::new();
    let undisturbed = World::new();
    let mut random = Random(seed);
    let mut model = Model::new();
    let mut kills = 0;
    for round in 0..rounds {
        let mut survivors: Vec<Value> = live_objects(&killed);
        for _ in 0..1 + random.below(3) {
            edit_randomly(&mut model, &mut random);
            survivors.retain(|found| is_declared(&model, found));
            write(&killed, &model);
            // Now and then the stage's name has a typo too, whose hold must leave no trace.
            killed.stages(&[if random.below(6) == 0 { "dve" } else { "dev" }]);
            // The sync is killed after this many changes and then this delay.
            let changes = random.below(4) as usize;
            let delay = Duration::from_millis(random.below(30));
            let mut sync = Background::start(&killed, "towpath sync");
            let deadline = Instant::now() + Duration::from_secs(120);
            while sync.log().lines().count() <= changes && !sync.has_ended() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(delay);
            kills += usize::from(!sync.has_ended());
        }
        killed.stages(&["dev"]);
        write(&undisturbed, &model);
        killed.sync();
        undisturbed.sync();
        assert_eq!(state(&killed), state(&undisturbed), "seed {seed}, round {round}");
        assert_kept(&killed, &model, &survivors, &format!("seed {seed}, round {round}"));
        killed.assert_nothing_to_do();
    }
    assert!(kills > 0, "every sync ended before its kill");
}

#[test]
fn a_few_edits_and_kills_end_as_an_undisturbed_sync_does() {
    edits_and_kills(1, 4);
}

#[test]
#[ignore = "long: scripts/test --long"]
fn many_edits_and_kills_end_as_an_undisturbed_sync_does() {
    for seed in 2..6 {
        edits_and_kills(seed, 25);
    }
}

#[test]
fn a_few_hasty_commits_and_restarts_end_as_an_undisturbed_sync_does() {
    commits_and_restarts(1, 4);
}

#[test]
#[ignore = "long: scripts/test --long"]
fn many_hasty_commits_and_restarts_end_as_an_undisturbed_sync_does() {
    for seed in 2..6 {
        commits_and_restarts(seed, 15);
    }
}
