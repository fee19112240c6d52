//! A project's files, its tags, and their signatures.

use std::fs;
use std::process::Command;

use git2::{ObjectType, Oid, Repository};
use tempfile::TempDir;

use super::Target;
use towpath_config::{self as config, Pin, Slo, Version};
use towpath_core::object::ServiceId;
use towpath_delivery::query::{Facts, query};
use towpath_git::{Author, Draft, Edits, Entry, Origin, Signers, Snapshot};
use towpath_render::{Environment, Renderer};

/// Each file's path in `.keptn` is its first line.
const FILES: [&str; 13] = [
    "shipyard.yaml\napiVersion: spec.keptn.sh/0.2.3\nkind: Shipyard\nmetadata: {name: shipyard-shop}\nspec:\n  stages:\n  - name: dev\n    sequences:\n    - name: delivery\n      tasks: [{name: deployment}, {name: evaluation, triggeredAfter: 1m, properties: {timeframe: 5m}}]\n  - name: qa\n    sequences:\n    - name: delivery\n      triggeredOn: [{event: dev.delivery.finished, selector: {match: {result: pass}}}]\n      tasks: [{name: approval, properties: {pass: manual}}]\n",
    "project.yaml\nname: shop\npreviews: {like: dev, lifetime: 72h, url: 'https://pr-$NUMBER.example.com'}\n",
    "stages/dev/stage.yaml\nnamespace: shop\nquota: {cpu: '8', memory: 16Gi}\nfreeze: [{from: 'Fri 16:00', until: 'Mon 08:00', timeZone: Europe/Berlin}, {from: 2026-01-01, until: 2028-01-01, timeZone: UTC}]\n",
    "stages/dev/web/metadata.yaml\nversion: HEAD\nprevious: 1.0\ndependsOn: [web-db]\n",
    "stages/qa/web/metadata.yaml\nversion: 1.0\nresolved: 1.0@85a3f2c\ncandidate: HEAD\n",
    "stages/dev/web-db/metadata.yaml\nversion: HEAD\n",
    "services/web/kustomize/kustomization.yaml\nresources: [../kustomize/, 'https://example.com/a?ref=1']\nsecretGenerator: [{name: a, files: [k=../slo.yaml]}]\n",
    "services/web/slo.yaml\nspec_version: '1.0'\nfilter: {job: '=~a'}\ncomparison: {compare_with: several_results, number_of_comparison_results: 3, aggregate_function: p90}\nobjectives:\n- sli: errors\n  weight: 2\n  pass: [{criteria: ['<=+10%', '<600']}]\n- sli: throughput\n  weight: 1\ntotal_score: {pass: 90%, warning: 75%}\n",
    "services/web/prometheus/sli.yaml\nindicators:\n  errors: sum(rate(e{job=\"$SERVICE\",a='$job'}[$DURATION_SECONDS]))\n",
    "services/web/workflows/test.yaml\ntimeout: 10m\nsteps:\n- {name: a, image: busybox, script: 'true', resources: {limits: {memory: 1Gi}}}\n",
    "services/web/remediation.yaml\napiVersion: spec.keptn.sh/0.1.4\nkind: Remediation\nspec:\n  remediations: [{problemType: default, actionsOnOpen: [{action: scaling, value: '1'}]}]\n",
    "services/web-db/terraform/main.tf\n/* a */\nmodule \"a\" {\n  source = \"./\"\n}\nterraform {\n  backend \"s3\" {}\n}\noutput \"url\" { value = 1 }\n",
    "services/web-db/values.yaml\nname: a-b\nlist: [1]\n",
];
const WORDS: &[&str] = &[
    "[]",
    "{}",
    "~",
    "''",
    "[",
    "{",
    "- ",
    ": ",
    "&a ",
    "*a",
    "web",
    "dev",
    "qa",
    "HEAD",
    "@",
    "/",
    "../",
    ".",
    "-",
    "%",
    "$",
    "${outputs.web.a}",
    "${outputs.",
    "99999999999h",
    "0s",
    "24:00",
    "2026-02-30 00:00",
    "+262142-12-31T23:59",
    "p0",
    "1e308%",
];

pub fn edits<'a>(files: impl IntoIterator<Item = &'a [u8]>) -> Edits {
    let mut edits = Edits::default();
    for file in files {
        let (path, content) = file.split_at(file.iter().position(|byte| *byte == b'\n').unwrap_or(0));
        let path = String::from_utf8_lossy(path);
        // Git holds no other paths.
        if path.len() < 200 && path.split('/').all(|name| !matches!(name, "" | "." | "..")) {
            edits.put(format!(".keptn/{path}"), Entry::file(content.get(1..).unwrap_or_default()));
        }
    }
    edits
}

/// With one signed commit of `FILES`.
pub struct Fixture {
    folder: TempDir,
    origin: Origin,
    head: Oid,
}

impl Fixture {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key = folder.path().join("key");
        assert!(
            Command::new("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(&key)
                .status()
                .unwrap()
                .success()
        );
        let repository = Repository::init_bare(folder.path().join("git")).unwrap();
        let plain = Origin::new(repository.path().to_str().unwrap(), None, folder.path());
        let (nobody, tree) = (
            git2::Signature::now("a", "a@example.com").unwrap(),
            repository.treebuilder(None).unwrap().write().unwrap(),
        );
        repository.commit(Some("HEAD"), &nobody, &nobody, "", &repository.find_tree(tree).unwrap(), &[]).unwrap();
        let draft = |_: &Snapshot| Ok((Draft { edits: edits(FILES.map(str::as_bytes)), ..Draft::default() }, ()));
        let unsigned = plain.write(&Author::named("a"), draft).unwrap().head.unwrap();
        let unsigned = repository.find_commit(unsigned.parse().unwrap()).unwrap();
        let content = repository.commit_create_buffer(&nobody, &nobody, "", &unsigned.tree().unwrap(), &[]).unwrap();
        fs::write(folder.path().join("commit"), &*content).unwrap();
        let sign = ["-q", "-Y", "sign", "-n", "git", "-f", "key", "commit"];
        assert!(Command::new("ssh-keygen").args(sign).current_dir(folder.path()).status().unwrap().success());
        let signature = fs::read_to_string(folder.path().join("commit.sig")).unwrap();
        let head = repository.commit_signed(str::from_utf8(&content).unwrap(), signature.trim(), None).unwrap();
        repository.head().unwrap().set_target(head, "").unwrap();
        Self { origin: plain, folder, head }
    }

    pub fn snapshot(&self) -> Snapshot {
        self.origin.snapshot().unwrap()
    }

    fn repository(&self) -> Repository {
        Repository::open(self.folder.path().join("git")).unwrap()
    }
}

/// All that `validate` and delivery read, short of a render.
pub fn load(snapshot: Snapshot) {
    let project = match config::load_for_checking(snapshot) {
        Ok(project) => project,
        Err(problems) => return assert!(!problems.is_empty()),
    };
    let _ = (config::unread_files(&project, &[]), config::task_file_problems(&project));
    for (window, _) in project.stages.iter().flat_map(|stage| &stage.freezes) {
        window.end(chrono::DateTime::from_timestamp(1_800_000_000, 0).unwrap());
    }
    for placement in project.placements.values() {
        assert!(placement.inputs.as_ref().err().is_none_or(|problems| !problems.is_empty()));
        placement
            .terraform()
            .into_iter()
            .for_each(|(_, service)| _ = (service.module.outputs(), service.module.has_backend()));
        let _ = Pin::read(&project.snapshot, &placement.id).map(|pin| pin.edits(&project.snapshot, &placement.id));
    }
    let Some(slo) = Slo::find(&project.snapshot, &ServiceId::new("dev", "web"), None, &mut Vec::new()) else { return };
    assert!(slo.pass.is_finite() && slo.objectives.iter().map(|objective| objective.weight).sum::<f64>().is_finite());
    let facts = Facts::from(
        [("SERVICE", "w\"'`"), ("DURATION_SECONDS", "5s")].map(|(key, value)| (key.to_owned(), value.to_owned())),
    );
    slo.objectives.iter().for_each(|objective| _ = query(&slo, &objective.sli, &facts));
}

pub fn project_files() -> Target {
    let fixture = Fixture::new();
    let whole = config::load(fixture.snapshot()).map_err(|problems| format!("{problems:?}")).unwrap();
    assert_eq!((&whole.stages[0].problems, config::task_file_problems(&whole)), (&vec![], vec![]));
    Target::new(&FILES, WORDS, move |file| {
        let _kept = &fixture;
        whole.snapshot.edited(&edits([file])).into_iter().for_each(load);
    })
}

pub fn definitions() -> Target {
    const FILES: [&str; 5] = [
        "services/app/service/app.yaml\nservice:\n  name: app\n  image: busybox\n  replicas: 2\n  container: {cpu: 100, ram: 32}\n  ports: [db.port, 8080]\n  probes:\n    readiness: {type: httpGet, port: {{ db.port }}, path: /}\n  pre:\n  - {name: make, type: single, command: 'a {{ m.twice(db.password) }}'}\n  daemon:\n    command: [a, \"{{ address('app', db.port) }}\"]\n    user: nobody\n    files: [conf]\nfiles:\n  conf: {path: /etc/a, content: a.j2, perm: '0400'}\n",
        "services/app/service/files/defaults.yaml\nconfigs:\n  db: {port: 5432, hosts: [a, b]}\nsecret_configs:\n  db:\n    password: ${generated}\n",
        "services/app/service/files/a.j2\n{% for host in db.hosts %}{{ host | upper }}:{{ db.port + 1 }} {% endfor %}{{ 'a' * 2 }} {{ range(3) | list }} {{ db.password | indent(2) }}\n",
        "base/macros/m.j2\n{% macro twice(a) %}{{ a }}{{ a }}{% endmacro %}\n",
        "stages/dev/app/values.yaml\nreplicas: {app: 3}\ndb: {port: 1}\n",
    ];
    let fixture = Fixture::new();
    let pin = "stages/dev/app/metadata.yaml\nversion: HEAD";
    let whole = fixture.snapshot().edited(&edits(FILES.into_iter().chain([pin]).map(str::as_bytes))).unwrap();
    let words = &[
        "{{ ",
        " }}",
        "{% ",
        " %}",
        "[]",
        "{}",
        "~",
        "[",
        "(",
        "-",
        "*",
        "**",
        "db",
        "app",
        "m.twice(",
        "twice(a)",
        "{% include 'a.j2' %}",
        "65536",
        "999999999",
        "/",
        "single",
        "&a ",
        "*a",
        "${generated}",
        "${outputs.app.a}",
    ];
    let (runtime, renderer) = (
        tokio::runtime::Builder::new_current_thread().build().unwrap(),
        Renderer::new(fixture.folder.path(), "runner"),
    );
    Target::new(&FILES, words, move |file| {
        let _kept = &fixture;
        let Some(project) = whole.edited(&edits([file])).ok().and_then(|snapshot| config::load(snapshot).ok()) else {
            return;
        };
        let Some(placement) = project.placements.get(&ServiceId::new("dev", "app")) else { return };
        let rendered = placement
            .inputs
            .clone()
            .and_then(|inputs| runtime.block_on(renderer.render(&inputs, &Environment::offline())));
        let is_seed = FILES.iter().any(|seed| seed.as_bytes() == file);
        rendered.err().into_iter().for_each(|problems| assert!(!is_seed && !problems.is_empty(), "{problems:?}"));
    })
}

/// A tag is the version that names it, of one service at most.
pub fn tag_names() -> Target {
    let fixture = Fixture::new();
    let words = &["-", "web", "db", "/", ".", "v", "+", "HEAD", "-rc.1", "@"];
    Target::of_text(&["web-1.0.0", "web-db-v2.10.0-rc.1+b", "web-", "team/web-1"], words, move |tag| {
        let repository = fixture.repository();
        let Ok(mut reference) = repository.reference(&format!("refs/tags/{tag}"), fixture.head, true, "") else {
            return;
        };
        let snapshot = fixture.snapshot();
        if let Some((service, version)) = Version::of_tag(&snapshot, tag) {
            assert_eq!(format!("{service}-{}", version.name), tag);
            assert_eq!(Version::tagged(&snapshot, &service, &version.name).unwrap(), version);
            assert_eq!(Version::all_of(&snapshot, &service), [version]);
            assert_eq!(Version::all_of(&snapshot, if service == "web" { "web-db" } else { "web" }), []);
        }
        reference.delete().unwrap();
    })
}

/// No change to what is signed goes unnoticed.
pub fn signed_tags() -> Target {
    let fixture = Fixture::new();
    let key = fixture.folder.path().join("key");
    let origin = fixture.origin.clone().requiring(&key.with_extension("pub")).signing_with(&key);
    origin.tag("web-1", &fixture.head.to_string(), "web 1\n", &Author::named("a")).unwrap();
    let repository = fixture.repository();
    let signed =
        repository.odb().unwrap().read(repository.refname_to_id("refs/tags/web-1").unwrap()).unwrap().data().to_vec();
    let content = String::from_utf8_lossy(&signed).split("-----BEGIN").next().unwrap().to_owned();
    let words =
        &["\n-----BEGIN SSH SIGNATURE-----\n", "-----END SSH SIGNATURE-----\n", "AAAA", "////", "=", "tag", "blob"];
    let seeds = [signed.clone()];
    Target::new(&seeds, words, move |object| {
        let id = repository.odb().unwrap().write(ObjectType::Tag, object).unwrap();
        fs::write(fixture.folder.path().join("git/refs/tags/web-1"), format!("{id}\n")).unwrap();
        let snapshot = origin.snapshot().unwrap();
        match Version::tagged(&snapshot, "web", "1") {
            Ok(_) => assert!(object.starts_with(format!("{content}-----BEGIN SSH").as_bytes())),
            Err(problem) => assert!(object != signed, "{problem}"),
        }
    })
}

pub fn allowed_signers() -> Target {
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g";
    let seeds = [
        format!("# ours\n{key} a\n"),
        format!("\"a b\" namespaces=\"g*t,!x\",valid-after=\"20200101Z\",valid-before=203001011200 {key}"),
    ];
    Target::new(&seeds, &["*", "?", "!", ",", "=", "Z", "cert-authority", "99991231", "0000"], |bytes| {
        match Signers::parse("signers", &String::from_utf8_lossy(bytes)) {
            Ok(signers) => assert!(signers.check(Some(bytes), b"", 0).is_err()),
            Err(problem) => assert!(problem.location.is_some() && problem.hint.is_some()),
        }
    })
}
