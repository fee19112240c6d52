//! Tests how the API refuses bad requests, and how it keeps the history in SQLite and in Postgres.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn without_a_token_every_route_answers_401_before_it_reads_the_body() {
    let mut site = Site::new(&["dev: deployment"]);
    site.world.set("TOWPATH_TOKEN", "");
    let server = site.serve(&site.url);
    let address = server.address();
    let token = std::fs::read_to_string(site.home().join("data/token")).unwrap();
    let document =
        site.run(&format!("curl -fsS --oauth2-bearer {token} http://{address}/api/v1/openapi.json")).ok().json();
    let routes = document["paths"].as_object().unwrap().iter();
    let routes: Vec<_> = routes
        .flat_map(|(path, methods)| {
            methods.as_object().unwrap().keys().map(move |method| (method.to_uppercase(), path))
        })
        .collect();
    assert!(routes.len() > 15);
    for (method, path) in routes {
        // The body never comes, so only a server that does not wait for it answers.
        let mut stream = TcpStream::connect(&address).unwrap();
        write!(
            stream,
            "{method} {} HTTP/1.1\r\nhost: x\r\nx-token: wrong\r\ncontent-length: 9\r\n\r\n",
            path.replace(['{', '}'], "")
        )
        .unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        assert_eq!(&start, b"HTTP/1.1 401", "{method} {path}");
    }
    site.towpath(&format!("history --server {address}")).fails().says("TOWPATH_TOKEN");
    assert!(!server.log().contains(&token));
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let site = Site::serving(&["dev: deployment"]);
    let deliveries = "/api/v1/projects/PROJECT/deliveries";
    let (code, refusal) =
        site.api(&format!("POST {deliveries}"), &json!({"service": "web", "version": "1", "onyl": true}));
    assert!(code == 400 && refusal["message"].as_str().unwrap().contains("unknown field `onyl`"), "{refusal}");
    let (code, refusal) = site.api("POST /api/v1/projects/PROJECT/resumptions", &Value::Null);
    assert!(code == 400 && refusal["message"].as_str().unwrap().contains("it has no body"), "{refusal}");
    site.towpath("login --no-browser").fails().says("has no OIDC provider");
    assert_eq!(site.api("GET /api/v1/projects/other/runs", &Value::Null).0, 404);
    assert_eq!(site.api("GET /api/v1/projects/PROJECT/runs?limit=0", &Value::Null).0, 422);
    assert_eq!(site.api("POST /api/v1/event", &json!({"type": "other"})).0, 400);
    for framing in ["", "-H transfer-encoding:chunked"] {
        site.curl(&format!("-H x-token:{TOKEN} {framing} --data-binary @-"), deliveries, &" ".repeat((1 << 20) + 1))
            .says("\n413");
    }
}

fn keeps_a_history(mut site: Site, sql: impl Fn(&Site, &str)) {
    site.objective("vector(1)");
    site.start();
    let mut stream = TcpStream::connect(site.server().address()).unwrap();
    write!(
        stream,
        "GET /api/v1/projects/{}/events/stream HTTP/1.1\r\nhost: x\r\nx-token: {TOKEN}\r\nlast-event-id: 0\r\n\r\n",
        site.project
    )
    .unwrap();
    for version in ["1.0.0", "1.1.0"] {
        site.tag(version);
    }
    let waiting = site.await_run("production delivery 1.1.0", "waitingForApproval");
    let mut streamed = String::new();
    while streamed.matches("approval.waiting").count() < 2 {
        let mut bytes = [0; 4096];
        let length = stream.read(&mut bytes).unwrap();
        assert_ne!(length, 0);
        streamed += &String::from_utf8_lossy(&bytes[..length]);
    }
    assert!(streamed.contains("id: 1\ndata: {\"number\":1,") && streamed.contains("pin.moved"), "{streamed}");
    assert_eq!(site.runs("--stage dev")[0]["tasks"][1]["evaluation"]["objectives"][0]["baseline"], 1.0);

    let first = site.towpath("history --limit 3 -o json").ok().json();
    let rest = site.towpath(&format!("history --limit 3 --before {} -o json", first["next"])).ok().json();
    assert_eq!((rest["runs"][0]["number"].clone(), rest["next"].clone()), (json!(1), Value::Null));
    site.towpath("history --limit 3").ok().says("--before 2");
    assert_eq!(site.runs("--open").len(), 2);
    assert_eq!(site.api("GET /api/v1/projects/PROJECT/runs?service=%00'--", &Value::Null).1["runs"], json!([]));

    site.towpath("reject web 1.0.0 --stage production --reason it's-<old>").ok();
    site.flags += " --retention 1s";
    site.start();
    eventually("what has ended is gone", || site.runs("").len() == 2);
    assert_eq!(site.runs("--open")[0]["id"], waiting["id"]);
    site.towpath("rollback web --stage dev --wait").ok();

    site.kill();
    sql(&site, "INSERT INTO towpath_migrations VALUES (99)");
    site.towpath(&format!("serve {} --listen 127.0.0.1:0 --data-dir ../data", site.url))
        .fails()
        .says("run the newer Towpath");
}

const STAGES: [&str; 2] = ["dev: deployment, evaluation {timeframe: 1s}", "production: approval, deployment"];

#[test]
fn the_history_is_streamed_paged_and_pruned_on_sqlite() {
    keeps_a_history(Site::new(&STAGES), |site, sql| {
        let url = format!("sqlite://{}/data/history.db", site.home().display());
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            sqlx::raw_sql(sqlx::AssertSqlSafe(sql))
                .execute(&sqlx::SqlitePool::connect(&url).await.unwrap())
                .await
                .unwrap();
        });
    });
}

#[test]
fn the_history_is_streamed_paged_and_pruned_on_postgres() {
    let mut site = Site::new(&STAGES);
    let url = site.use_postgres();
    keeps_a_history(site, |site, sql| {
        site.run_with(&format!("psql {url}"), sql).ok();
    });
}

#[test]
fn while_the_database_is_away_nothing_is_accepted_and_the_cluster_is_still_kept() {
    let mut site = Site::new(&["dev: deployment"]);
    let url = site.use_postgres();
    let (login, rest) = url.rsplit_once("127.0.0.1:").unwrap();
    let (port, name) = rest.split_once('/').unwrap();
    let relay = Relay::to(port.parse().unwrap());
    site.world.set("TOWPATH_DATABASE_URL", format!("{login}127.0.0.1:{}/{name}", relay.port));
    site.start();
    site.tag("1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    relay.set_open(false);
    site.tag("1.1.0");
    site.server().await_log("deliveries wait");
    site.kubectl("delete configmap web").ok();
    eventually("it is repaired", || site.live("dev") == "1.0.0");
    relay.set_open(true);
    eventually("the tag is delivered", || site.live("dev") == "1.1.0");
    assert!(!site.server().log().contains(login));
}
