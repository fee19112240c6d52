//! Tests what service definitions render to, and what `validate` reports about them.

use serde_json::{Value, json};

use crate::support::*;

fn rendered(world: &World, arguments: &str) -> Vec<Value> {
    world.towpath(&format!("render -o json {arguments}")).ok().json()["items"].as_array().unwrap().clone()
}

#[track_caller]
fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

/// Writes a service definition whose only file has this template.
fn define_with_template(world: &World, name: &str, template: &str, defaults: &str) {
    let definition = format!(
        "service: {{name: {name}, daemon: {{command: run, files: [f]}}}}\nfiles: {{f: {{path: /f, content: f.j2}}}}"
    );
    world.define(name, &definition, &[("f.j2", template), ("defaults.yaml", defaults)]);
}

/// Returns the rendered text of each service definition's file.
fn rendered_files(world: &World) -> Value {
    let files = world.towpath("render --files -o json").ok().json();
    let files = files["files"].as_array().unwrap().iter();
    files.map(|file| (file["definition"].as_str().unwrap().to_owned(), file["content"].clone())).collect()
}

#[test]
fn the_three_forms_make_the_same_objects() {
    let proposal = "
service:
  name: app
  kind: DaemonSet
  container: {privileged: true, cpu: 100, ram: 500}
  hostNetwork: true
  nodeSelector: {compute: 'true'}
  ports: [app_port]
  probes: {readiness: check.sh}
  pre: [{name: create_db, type: single, command: create, user: app}, {name: tidy, type: always, command: tidy}]
  daemon: {command: daemon.sh}";
    let june = "
service:
  name: app
  container: {privileged: 'true', host-net: 'true', daemonset: 'true', node-selector: {compute: 'true'}, cpu: 100, ram: 500}
  ports: [app_port]
  probes: {readiness: check.sh, liveness: 'true'}
  pre: [{name: create_db, type: single, command: create, user: app}, {name: tidy, command: tidy}]
  daemon: {command: daemon.sh}";
    let later = "
dsl_version: 0.4.0
service:
  name: app
  kind: DaemonSet
  hostNetwork: true
  nodeSelector: {compute: 'true'}
  ports:
    - {{ {'cont': app_port} }}
  containers:
    - name: app
      image: app
      # {% if app_port > 1 %}
      privileged: true
      # {% endif %}
      cpu: 100
      ram: 500
      probes: {readiness: {type: exec, command: check.sh}}
      pre: [{name: create_db, type: single, command: create, user: app}, {name: tidy, type: local, command: tidy}]
      daemon: {command: daemon.sh}";
    let world = World::with_no_cluster();
    let [proposal, june, later] = [proposal, june, later].map(|form| {
        world.define("app", form, &[("defaults.yaml", "configs: {app_port: 5000}")]);
        rendered(&world, "")
    });
    assert_eq!(proposal, june);
    assert_eq!(proposal, later);
    let pod = &find(&later, "DaemonSet", "app")["spec"]["template"]["spec"];
    let amounts = json!({"cpu": "100m", "memory": "500Mi"});
    assert_eq!(pod["containers"][0]["resources"], json!({"requests": amounts, "limits": amounts}));
    assert_eq!((&pod["hostNetwork"], &pod["nodeSelector"]), (&json!(true), &json!({"compute": "true"})));
    assert_eq!(find(&later, "Service", "app")["spec"]["ports"][0]["port"], 5000);
    assert_eq!(
        find(&later, "Job", "app-create-db")["spec"]["template"]["spec"]["containers"][0]["image"],
        "app:latest"
    );
}

#[test]
fn images_ports_volumes_and_replicas_follow_the_version_and_the_stage() {
    let world = World::new();
    let definition = "
service:
  name: db
  kind: StatefulSet
  replicas: 1
  ports: [5432, {cont: 80, node: 31987, ingress: admin}]
  volumes: [{name: data, path: /data, type: persistent, size: 1Gi}]
  env: {URL: 'db://{{ password }}@{{ address(\"db\", 5432) }}'}
  post: [{name: seed, type: single, image: 'tools:2', command: seed}]
  daemon: serve";
    world.define("db", definition, &[("defaults.yaml", "secret_configs: {password: correct-horse}")]);
    world.release("db-1.4.0");
    world.pin("dev", "db", "1.4.0");
    world.write("base/values.yaml", "registry: example.com/shop\ningress: {domain: example.org}\nreplicas: 9");
    world.write("stages/dev/db/values.yaml", "replicas: 3");

    let objects = rendered(&world, "");
    let set = &find(&objects, "StatefulSet", "db")["spec"];
    assert_eq!((&set["replicas"], &set["volumeClaimTemplates"][0]["metadata"]["name"]), (&json!(3), &json!("data")));
    assert_eq!(find(&objects, "Service", "db")["spec"]["type"], "ClusterIP");
    let opened = json!([{"name": "tcp-80", "port": 80, "nodePort": 31987, "protocol": "TCP"}]);
    assert_eq!(find(&objects, "Service", "db-node")["spec"]["ports"], opened);
    assert_eq!(find(&objects, "Ingress", "db")["spec"]["rules"][0]["host"], "admin.example.org");
    assert!(!json!(objects).to_string().contains("correct-horse"));
    let images = world.towpath("images --runner-image example.com/runner:7").ok().stdout;
    assert_eq!(images, "docker.io/library/tools:2\nexample.com/runner:7\nexample.com/shop/db:1.4.0\n");

    world.kubectl("create namespace PROJECT-dev").ok();
    world.kubectl_with("apply --dry-run=server", &[world.towpath("render").ok().stdout]);
}

#[test]
fn a_stage_shares_parameters_and_macros_and_a_service_keeps_what_it_defines() {
    let world = World::with_no_cluster();
    define_with_template(&world, "db", "{{ db.port }} {{ debug }}", "configs: {db: {port: 1, host: a}, debug: false}");
    define_with_template(
        &world,
        "web",
        "{{ links.to_db() }} {{ debug }} {{ db.host is defined }}",
        "configs: {debug: false}",
    );
    world.write("services/db/exports/links.j2", "{% macro to_db() %}{{ address('store', db.port) }}{% endmacro %}");
    world.write("services/db/metadata.yaml", "namespace: data");
    world.write("base/values.yaml", "db: {port: 2, host: null}\nservices: {store: {service_def: db}}");
    world.write("stages/dev/db/values.yaml", "db: {port: 3}\ndebug: true");
    assert_eq!(rendered_files(&world), json!({"db": "3 True", "web": "db.data.svc.cluster.local:3 False False"}));

    // A service that is delivered before its dependencies waits for them.
    world.remove("stages/dev/db");
    world.towpath("validate").ok().says("needs a service that is not in stage dev yet").says("lacks db");
    world.pin("dev", "db", "HEAD");
    world.write("services/db/service/files/defaults.yaml", "configs: [");
    world.towpath("render --service web").fails().says("db's cannot be read");
}

#[test]
fn a_plan_diffs_the_files_of_only_the_readers_and_shows_no_secret() {
    let world = World::with_no_cluster();
    define_with_template(
        &world,
        "db",
        "size={{ db.size }} key={{ db.key | upper }}\n",
        "configs: {db: {size: 1, port: 1}}\nsecret_configs: {db: {key: first-key}}",
    );
    define_with_template(&world, "web", "{{ db['port'] }}", "");
    world.commit();
    world.branch("bigger", || world.write("stages/dev/values.yaml", "db: {size: 2, key: second-key}"));
    let plan = world.towpath("plan --offline --base main").ok().says("-    size=1 key=***").says("+    size=2 key=***");
    plan.says("update Deployment").omits("/web").omits("-key").omits("-KEY");
    world.towpath("render --files").ok().says("==> dev/db: db: /f (0644) <==\nsize=2 key=***\n");
}

#[test]
fn a_dependency_in_another_namespace_gets_a_role_there_that_can_only_look() {
    let world = World::new();
    world.define("db", "service: {name: db, replicas: 0, daemon: run}", &[]);
    world.write("services/db/metadata.yaml", "namespace: PROJECT-data");
    world.define("web", "service: {name: web, replicas: 0, daemon: {command: run, dependencies: [db]}}", &[]);
    world.towpath("sync --service web").ok();
    let may =
        |what: &str| world.kubectl(&format!("auth can-i {what} --as system:serviceaccount:PROJECT-dev:web")).stdout;
    eventually("it may look", || may("list pods -n PROJECT-data") == "yes\n");
    assert_eq!(["list pods", "get configmaps -n PROJECT-data", "delete pods -n PROJECT-data"].map(may), ["no\n"; 3]);
}

#[test]
fn publishing_sets_a_parameter_and_an_image_in_a_definition_that_is_not_yaml() {
    let world = World::with_no_cluster();
    let definition = "service:\n  name: app\n  image: 'tool:1' # pinned\n  {% if size > 1 %}\n  replicas: {{ size }}\n  {% endif %}\n  daemon: run\n";
    world.define("app", definition, &[("defaults.yaml", "configs: {size: 1}")]);
    world.commit();
    world.towpath("publish app 1.0.0 --set size=4 --image tool:2").ok();
    world.pin("dev", "app", "1.0.0");
    let objects = rendered(&world, "");
    let spec = &find(&objects, "Deployment", "app")["spec"];
    assert_eq!((&spec["replicas"], &spec["template"]["spec"]["containers"][0]["image"]), (&json!(4), &json!("tool:2")));
}

#[test]
fn validate_names_the_file_and_the_line_of_each_mistake() {
    let world = World::with_no_cluster();
    world.define("db", "service: {name: db, daemon: {command: run, dependencies: [app/check]}}", &[]);
    world.service("queue", &[config_map("queue", "1")]);
    let good = "# {% if false %}
# These lines are not in the output,
# and still count.
# {% endif %}
service:
  name: app
  ports: [port]
  pre:
    - {name: check, type: single, command: 'check {{ app.size }}'}
  daemon:
    command: run {{ token }}
    dependencies: [db]
    files: [conf]
files:
  conf:
    path: /etc/app
    content: conf.j2
    perm: '0600'
";
    let defaults = "configs: {port: 80, app: {size: 1}}\nsecret_configs: {token: very-secret}";
    let check = |definition: &str, template: &str| {
        world.define("app", definition, &[("conf.j2", template), ("defaults.yaml", defaults)]);
        world.towpath("validate").omits("very-secret")
    };
    check(good, "").ok();
    let cycle = "dependencies: [db], command";
    for (old, new, line, message) in [
        ("app.size", "app.sise", 9, "undefined parameter `app.sise`"),
        ("[port]", "[prot]", 7, "did you mean `port`?"),
        ("[conf]", "[cnof]", 13, "unknown file key `cnof`"),
        ("[db]", "[bd]", 12, "unknown dependency `bd`"),
        ("[db]", "[queue]", 12, "add it to `dependsOn` in app's metadata.yaml"),
        ("single, command", &format!("single, {cycle}"), 9, "app/check -> db -> app/check"),
        ("0600", "0689", 18, "`0689` is not a mode"),
        ("conf.j2", "conf.j3", 17, "files/ has no `conf.j3`"),
        ("  daemon:", "  deamon:", 10, "did you mean `daemon`?"),
        ("type: single", "type: once", 9, "`once` is not a choice"),
        ("{{ token }}", "{{ token | upper }}", 11, "`token` is secret"),
        ("name: app", "name: {{ token }}", 6, "`token` is secret"),
        ("[port]", "[port", 8, "error"),
    ] {
        check(&good.replace(old, new), "").fails().says(message).says(&format!("app/service/app.yaml:{line}\n"));
    }
    for (template, message) in [
        ("\n{{ app.colour }}", "undefined parameter `app.colour`"),
        ("\n{{ address('db', app.port) }}", "undefined parameter"),
        ("\n{{ raise_exception('bad ' ~ token) }}", "bad ***"),
        ("\n{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "limit of 500000 steps"),
        ("\n{{ 'x' * 99999999 }}", "limit of 500000 steps"),
        ("\n{% include 'conf.j2' %}", "recursion limit"),
        (&format!("\n{{{{ 1{} }}}}", "+1".repeat(20_000)), "limit of 32 KiB"),
        (&format!("{}\n{{{{ a.b }}}}", "{% set a = [[[[a]]]] %}".repeat(20_000)), "undefined"),
    ] {
        check(good, template).fails().says(message).says("files/conf.j2:2\n");
    }
    check(good, "{{ 'x' * 2000000 }}").fails().says("output is over the limit of 1 MiB");
}

#[test]
fn a_parameter_is_secret_before_the_stage_has_the_version_that_marks_it() {
    let world = World::with_no_cluster();
    define_with_template(&world, "db", "", "");
    define_with_template(&world, "web", "{{ db.password }}", "");
    world.write("stages/dev/values.yaml", "db: {password: correct-horse}");
    world.release("db-1.0.0");
    define_with_template(&world, "db", "", "secret_configs: {db: {password: changeme}}");
    world.pin("dev", "db", "1.0.0");
    assert_eq!(rendered_files(&world)["web"], "***");
    world.remove("stages/dev/db");
    assert_eq!(rendered_files(&world)["web"], "***");
    world.towpath("render").ok().omits("correct-horse");

    world.write("services/db/service/files/defaults.yaml", "secret_configs: {db: {password: [");
    let refused = || world.towpath("render").fails().says("db may mark `db.password` as secret").omits("correct-horse");
    refused();
    world.pin("dev", "db", "1.0.0");
    refused();
    define_with_template(&world, "web", "{{ colour }}", "configs: {colour: red}");
    assert_eq!(rendered_files(&world)["web"], "red");
}

#[test]
fn an_address_goes_by_the_name_of_a_definition_and_not_of_its_file() {
    let world = World::with_no_cluster();
    world.define("db", "service: {name: postgres, daemon: run}", &[]);
    world.write("services/db/service/cache.yaml", "service: {name: redis, daemon: run}");
    world.write("services/db/metadata.yaml", "namespace: data");
    define_with_template(&world, "web", "{{ address('postgres', 5432) }} {{ address('cache') }}", "");
    world.write("services/web/metadata.yaml", "namespace: front");
    assert_eq!(rendered_files(&world)["web"], "postgres.data.svc.cluster.local:5432 cache.front.svc.cluster.local");
}

#[test]
fn a_definition_may_pass_a_secret_on_but_not_compute_with_it() {
    let world = World::with_no_cluster();
    let defaults = "configs: {app: {user: u}}\nsecret_configs: {app: {password: very-secret}}";
    let check = |expression: &str| {
        let definition = format!("service:\n  name: app\n  daemon: |\n    run {{{{ {expression} }}}}\n");
        world.define("app", &definition, &[("defaults.yaml", defaults)]);
        world.towpath("validate").omits("very-secret")
    };
    for expression in ["(app.user | upper) ~ ':' ~ app.password", "app.password | default('x')", "[app.password]"] {
        check(expression).ok();
    }
    for expression in [
        "(app.user ~ ':' ~ app.password) | upper",
        "(app.user ~ app.password) | replace('@', '%40')",
        "app.password.lower()",
        "app.password[:8]",
    ] {
        check(expression).fails().says("computes with a secret").says("app/service/app.yaml:4\n");
    }
}

#[test]
fn a_secret_that_yaml_would_change_needs_quotes() {
    let world = World::with_no_cluster();
    let defaults = |value: &str| format!("configs: {{mode: 0644}}\nsecret_configs:\n  password: {value}\n");
    let check = |value: &str| {
        define_with_template(&world, "app", "{{ password }} {{ mode }}", &defaults(value));
        world.towpath("validate")
    };
    for value in ["012345", "12e4", "!HUNTER2"] {
        check(value).fails().says("in quotes").says("files/defaults.yaml:3\n").omits(value);
    }
    for value in ["'012345'", "'!HUNTER2'", "12345"] {
        check(value).ok();
    }
    world.write("stages/dev/values.yaml", "password: 012345");
    world.towpath("validate").fails().says("stages/dev/values.yaml:1\n").omits("012345");
}

#[test]
fn volumes_of_one_name_need_one_source() {
    let world = World::with_no_cluster();
    let check = |volume: &str| {
        let definition = format!(
            "service:
  name: app
  containers:
    - {{name: one, daemon: run, volumes: [{{name: data, path: /a}}]}}
    - {{name: two, daemon: run, volumes: [{{name: data, {volume}}}]}}"
        );
        world.define("app", &definition, &[]);
        world.towpath("validate")
    };
    check("path: /a, mount-path: /b").ok();
    for volume in ["path: /b", "path: /a, type: empty-dir"] {
        check(volume).fails().says("`data` has another source on line 4").says("app.yaml:5\n");
    }
}

#[test]
fn a_container_written_as_a_list_is_reported() {
    let world = World::with_no_cluster();
    world.define("app", "service:\n  name: app\n  container: [{cpu: 100}]\n  daemon: run", &[]);
    world.towpath("validate").fails().says("did you mean `containers`?").says("app.yaml:3\n");
}

#[test]
fn an_ingress_needs_a_name() {
    let world = World::with_no_cluster();
    world.define("app", "service:\n  name: app\n  ports: [{cont: 80, ingress: true}]\n  daemon: run", &[]);
    world.towpath("validate").fails().says("first part of a host name").says("app.yaml:3\n");
}

#[test]
fn two_files_share_a_path_only_in_different_containers() {
    let world = World::with_no_cluster();
    let check = |kind: &str| {
        let definition = format!(
            "service:
  name: app
  pre: [{{name: first, type: {kind}, command: run, files: [one]}}]
  daemon: {{command: run, files: [two]}}
files:
  one: {{path: /f, content: f.j2}}
  two: {{path: /f, content: f.j2}}"
        );
        world.define("app", &definition, &[("f.j2", "text")]);
        world.towpath("validate")
    };
    check("single").ok();
    check("always").fails().says("`one` and `two` have the same path").says("app.yaml:7\n");
}

#[test]
fn the_page_on_adding_a_service_works_as_it_is_written() {
    let world = World::with_no_cluster();
    for block in include_str!("../../docs/adding-a-service.md").split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        if language != "sh" {
            world.write(text.lines().next().unwrap().split_once(".keptn/").unwrap().1, text);
            continue;
        }
        for line in text.lines().filter(|line| !line.starts_with("towpath ")) {
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", line]).current_dir(world.repository()).env("TOWPATH_SOURCE", env!("CARGO_MANIFEST_DIR"));
            run(&mut shell, "").ok();
        }
    }
    world.towpath("validate").ok().omits("not in stage");
    world.towpath("render --files --service billing").ok().says("workers = 8").says("orders:***@orders-db.");
}
