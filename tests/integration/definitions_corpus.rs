//! Tests real service definitions, which are read in place from a corpus beside the checkout.

use std::fs;

use crate::support::*;

/// Asserts that one year's definitions render to objects that the API server accepts. `values` supplies what nothing in
/// the corpus defines, and `absent` lists the dependencies that the corpus has no definition of.
fn renders_what_the_server_accepts(year: &str, values: &str, absent: &[&str], expected: usize) {
    let Some(folder) = corpus(&format!("ccp/{year}")) else { return };
    let world = World::new();
    world.copy_in(&folder, &format!("../ccp/{year}"));
    let omitted = fs::read_to_string(corpus("OMITTED.tsv").unwrap()).unwrap();
    for path in omitted.lines().filter_map(|row| row.split('\t').next()).filter(|path| path.starts_with("ccp/")) {
        world.write(&format!("../{path}"), "a stand-in\n");
    }
    for name in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let mut files = fs::read_dir(folder.join(&name).join("service")).into_iter().flatten().flatten();
        if files.any(|file| file.path().extension().is_some_and(|ending| ending == "yaml")) {
            world.write(&format!("services/{name}/metadata.yaml"), &format!("source: {{path: ccp/{year}/{name}}}"));
            world.pin("dev", &name, "HEAD");
        }
    }
    world.write("base/values.yaml", values);
    // The tool that these definitions were written for supplied some parameters of its own.
    let defaults = fs::read_to_string(folder.join("fuel-ccp/fuel_ccp/resources/defaults.yaml")).unwrap_or_default();
    let stand_ins: String =
        absent.iter().map(|name| format!("---\nservice: {{name: {name}, daemon: run}}\n")).collect();
    world.define("stand-ins", &stand_ins, &[("defaults.yaml", &defaults)]);

    let objects = world.towpath("render").ok().stdout;
    world.kubectl("create namespace PROJECT-dev").ok();
    let accepted = world.kubectl_with("apply --server-side --dry-run=server", &[objects]).stdout;
    assert_eq!(accepted.lines().filter(|line| line.contains(".apps/")).count(), expected + absent.len());
}

#[test]
fn every_definition_of_june_2016_renders_what_the_server_accepts() {
    let values = "{nova_api_host: 192.0.2.1, nova_api_ec2_port: 8773}";
    renders_what_the_server_accepts("2016-06", values, &["openvswitch-vswitchd"], 19);
}

#[test]
fn every_definition_of_2017_renders_what_the_server_accepts() {
    let values = "
services: {database: {service_def: galera}, rpc: {service_def: rabbitmq}, notifications: {service_def: rabbitmq}}
ingress: {enabled: true}
neutron: {sriov: {devices: []}}
calico_etcd_host: 192.0.2.1
calico_etcd_port: 2379
ironic: {username: ironic, password: ironic, api_port: {cont: 6385}}
elasticsearch: {port: {cont: 9200}}";
    renders_what_the_server_accepts("2017", values, &["elasticsearch", "ironic-user-create"], 36);
}
