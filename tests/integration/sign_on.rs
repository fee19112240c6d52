//! Tokens, sessions, and signing in at a real OpenID Connect provider.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, TimeDelta, Utc};
use ring::hmac;
use serde_json::json;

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

#[test]
fn replicas_share_sessions_and_sign_outs_and_the_admin_token_signs_nothing() {
    let mut site = Site::serving(&["dev: deployment"]);
    let other = Background::start(&site, &format!("towpath serve {} --listen 127.0.0.1:0", site.url));
    let csrf = Browser::sign_in(&site).csrf;
    let visit = |site: &Site, address: String| {
        site.run(&format!(
            "curl -sS --max-time 100 -b ../cookies -w \\n%{{http_code}} http://{address}/p/PROJECT/history"
        ))
    };
    visit(&site, other.address()).says("\n200");
    site.curl(&format!("-b ../cookies -d csrf={csrf}"), "/sign-out", "").says("\n303");
    visit(&site, other.address()).says("\n303");
    drop(other);
    site.start();
    visit(&site, site.server().address()).says("\n303");

    let caller = json!({"name": "someone", "identities": [], "grants": [{"role": "admin"}]});
    let claim = json!([{"Forwarded": caller}, Utc::now() + TimeDelta::hours(1)]);
    let body = format!("pass.{}", URL_SAFE_NO_PAD.encode(claim.to_string()));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, TOKEN.as_bytes()), body.as_bytes());
    site.towpath_as(&format!("{body}.{}", hex::encode(signature)), "whoami").fails().says("no valid token");
}

#[test]
fn a_token_lasts_90_days_is_warned_of_and_waits_for_an_admin_after_a_restore() {
    let mut site = Site::serving(&["dev: deployment"]);
    let make = |flags: &str| site.towpath(&format!("token create {flags} --role viewer -o json")).ok().json();
    let usual = make("usual");
    let end: DateTime<Utc> = usual["expires"].as_str().unwrap().parse().unwrap();
    assert_eq!((end + TimeDelta::hours(1) - Utc::now()).num_days(), 90);
    let lasting = make("lasting --lifetime never");
    assert!(lasting["expires"].is_null());
    let soon = make("soon --lifetime 13d");
    let over = make("over --lifetime 1ms");
    let [usual, lasting, soon, over] =
        [usual, lasting, soon, over].map(|made| made["token"].as_str().unwrap().to_owned());

    site.towpath_as(&usual, "history").ok().omits("expires");
    site.towpath_as(&soon, "history").ok().says("your token expires at");
    site.towpath_as(&over, "history").fails().says("the token over expired at");
    site.towpath("token list").ok().says("the token soon expires at").omits("the token usual");
    site.curl("", "/metrics", "").says(&site.fill("towpath_tokens_expiring{project=\"PROJECT\"} 1"));

    site.towpath("backup ../saved --only history --data-dir ../data").ok();
    site.towpath("token revoke lasting").ok();
    site.server_mut().terminate();
    site.towpath("restore ../saved --data-dir ../data --replace-history").ok().says("Disabled 4 tokens");
    site.start();
    site.towpath_as(&lasting, "history").fails().says("towpath token enable lasting");
    site.towpath("token list").ok().says("disabled");
    site.towpath("token enable usual").ok().says("Enabled usual");
    site.towpath_as(&usual, "history").ok();
    site.towpath_as(&lasting, "history").fails();
    site.towpath("token revoke lasting").ok();
    site.towpath("token enable --all").ok().says("Enabled soon").omits("usual");

    site.server_mut().terminate();
    site.towpath("restore ../saved --data-dir ../data --replace-history --keep-tokens").ok().omits("Disabled");
    site.start();
    site.towpath_as(&lasting, "history").ok();
    site.server().await_log("the token soon expires at");
}
