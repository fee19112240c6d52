//! Signing in at a real OpenID Connect provider.

use crate::support::*;

fn browse(world: &World, person: &str, address: &str) -> Run {
    world
        .run(&format!("curl -sSL --max-time 60 -c ../{person}.jar -b ../{person}.jar -H x-person:{person} {address}"))
        .ok()
}

fn log_in(world: &World, person: &str, flags: &str) -> String {
    let mut login = Background::start(world, &format!("towpath login --no-browser {flags}"));
    login.await_log("challenge=");
    browse(world, person, login.log().split_whitespace().find(|word| word.starts_with("http")).unwrap());
    eventually("it has ended", || login.has_ended());
    login.log()
}

#[test]
fn groups_become_roles_on_the_command_line_and_in_the_console() {
    let (mut site, address) = (Site::new(&["dev: deployment"]), free_address());
    let provider = Background::start(
        &site,
        &format!("node {}/tests/oidc/provider.js http://{address}/oidc/callback", env!("CARGO_MANIFEST_DIR")),
    );
    let oidc =
        format!("oidc: {{issuer: 'http://{}', clientId: towpath, clientSecretFile: secret}}\n", provider.address());
    let roles =
        site.fill("roles: [{role: deployer, project: PROJECT, groups: [shippers], users: [unverified@example.com]}]\n");
    let host = Host::new(&[site.entry("")], &format!("{oidc}{roles}"));
    host.write("secret", "the client's secret\r\n");
    let host = host.start(&format!("--listen {address} --public-url http://{address}"));
    host.adopt(&mut site);
    site.world.variables.retain(|(name, _)| name != "TOWPATH_TOKEN");
    site.towpath("history").fails().says("towpath login");

    assert!(log_in(&site, "unverified", "").contains("with no role"));
    site.towpath("history").fails().says("has no project");
    assert!(log_in(&site, "shippers", "").contains(&site.fill("deployer of PROJECT")));
    host.server.as_ref().unwrap().await_log("reconciling");
    site.tag("1.0.0");
    site.towpath("deploy web 1.0.0 --wait").ok();
    site.towpath("history --events").ok().says("shippers@example.com: Deploy");
    site.towpath("token list").fails().says("needs the role admin");
    browse(&site, "other", &format!("http://{address}/oidc/callback?code=x&state=y")).says("begun in another browser");

    let by_another_name = format!("--server http://{}", address.replace("127.0.0.1", "localhost"));
    assert!(log_in(&site, "shippers", &by_another_name).contains("deployer of"));

    host.write("secret", "another client's");
    host.configure(&[site.entry("")], &oidc);
    eventually("the role is gone", || site.towpath("whoami").ok().stdout.contains("with no role"));
    assert!(log_in(&site, "shippers", "").contains("cannot sign in"));
}
