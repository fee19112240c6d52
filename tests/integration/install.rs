//! The chart, on the real node.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use crate::support::*;

/// Gitea on a port of the node, by way of a Unix socket, since no route leads out of the node.
struct Passage {
    ends: Vec<Child>,
    url: String,
}

impl Passage {
    fn to(gitea: &Gitea, world: &World) -> Self {
        let sandbox = Path::new(&world.kubeconfig).ancestors().nth(2).unwrap();
        let (home, name) = (sandbox.ancestors().nth(2).unwrap(), sandbox.file_name().unwrap().display());
        let node = world.run("kubectl get node node -o jsonpath={.status.addresses[0].address}").ok().stdout;
        let (socket, port) = (world.home().join("gitea.socket"), 20_000 + std::process::id() % 10_000);
        let (socket, script) = (socket.display(), in_checkout("scripts/sandbox"));
        let ends = [
            format!("socat UNIX-LISTEN:{socket},fork OPENSSL:{},cafile={}", gitea.host, gitea.authority),
            format!(
                "{} exec {name} socat TCP4-LISTEN:{port},bind={node},reuseaddr,fork UNIX:{socket}",
                script.display()
            ),
        ];
        let start = |line: &String| {
            let mut command = world.command(line);
            command.env("TOWPATH_SANDBOX_HOME", home).stdin(Stdio::null()).process_group(0).spawn().unwrap()
        };
        Self { ends: ends.iter().map(start).collect(), url: format!("http://{node}:{port}/{}/PROJECT.git", gitea.user) }
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        for end in &mut self.ends {
            let _ = kill_process_group(Pid::from_child(end), Signal::KILL);
            let _ = end.wait();
        }
    }
}

/// The release `PROJECT` in the namespace `PROJECT-platform`, with what a cluster would have for it.
struct Installation<'a>(&'a World);

impl<'a> Installation<'a> {
    fn prepare(world: &'a World, gitea: &Gitea) -> Self {
        let (installation, folder) = (Self(world), world.home().join("volume"));
        std::fs::create_dir(&folder).unwrap();
        let node = "{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}";
        let volume = format!(
            "spec: {{storageClassName: PROJECT, capacity: {{storage: 5Gi}}, accessModes: [ReadWriteOnce], local: {{path: {}}}, nodeAffinity: {{required: {{nodeSelectorTerms: [{node}]}}}}}}",
            folder.display()
        );
        // Other tests' servers need the controllers' Lease.
        let rule =
            "{apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}";
        let allowed = "object.metadata.name != 'controllers' || !request.userInfo.username.endsWith(':PROJECT')";
        let policy = format!(
            "spec: {{matchConstraints: {{resourceRules: [{rule}]}}, validations: [{{expression: \"{allowed}\"}}]}}"
        );
        let (admission, binding) =
            ("admissionregistration.k8s.io/v1", "spec: {policyName: PROJECT, validationActions: [Deny]}");
        let objects = [
            namespace("PROJECT-platform") + "  labels: {pod-security.kubernetes.io/enforce: restricted}\n",
            in_namespace(secret("git", &format!("TOWPATH_GIT_TOKEN: '{}'", gitea.token)), "PROJECT-platform"),
            object("v1", "PersistentVolume", "PROJECT", &volume),
            object(admission, "ValidatingAdmissionPolicy", "PROJECT", &policy),
            object(admission, "ValidatingAdmissionPolicyBinding", "PROJECT", binding),
        ];
        world.run_with("kubectl apply -f -", &objects.join("---\n")).ok();
        installation
    }

    fn kubectl(&self, arguments: &str) -> Run {
        self.0.run(&format!("kubectl -n PROJECT-platform {arguments}"))
    }

    /// In the server's Pod.
    fn shell(&self, script: &str) -> Run {
        let prelude = "export TOWPATH_SERVER=http://PROJECT:8080 TOWPATH_TOKEN=$(cat /data/token)";
        self.0.run_with("kubectl -n PROJECT-platform exec -i deploy/PROJECT -- sh -e", &format!("{prelude}\n{script}"))
    }

    fn pods(&self) -> String {
        self.kubectl("get pods -o name").ok().stdout
    }
}

impl Drop for Installation<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}{}", self.kubectl("describe pods").all(), self.kubectl("logs deploy/PROJECT --tail 40").all());
        }
        self.0.run("helm uninstall PROJECT -n PROJECT-platform");
        self.kubectl("delete --wait=false namespace/PROJECT-platform persistentvolume/PROJECT");
        self.kubectl("delete validatingadmissionpolicybinding/PROJECT validatingadmissionpolicy/PROJECT");
    }
}

#[test]
fn the_chart_delivers_a_tag_manages_itself_and_goes_without_the_workloads() {
    if setting("TOWPATH_SANDBOX_MODE") != "node" {
        return skip("only the sandbox's own node has a way to Gitea");
    }
    let site = Forged::new(&["dev: deployment"], |site| {
        site.chart("banner", "", &[config_map("banner", "by Helm")]);
        site.write("services/menu/kustomize/kustomization.yaml", "resources: [menu.yaml]\n");
        site.write("services/menu/kustomize/menu.yaml", &config_map("menu", "by Kustomize"));
        site.pin("dev", "menu", "HEAD");
    });
    let passage = Passage::to(&site.gitea, &site);
    let towpath = Installation::prepare(&site, &site.gitea);
    let image = std::env::var("TOWPATH_TEST_IMAGE").unwrap_or("towpath-runner".to_owned());
    let mut values = json!({
        "image": {"repository": image},
        "repository": {"url": passage.url, "interval": "500ms"},
        "envFrom": [{"secretRef": {"name": "git"}}],
        "persistence": {"storageClass": "PROJECT"},
        "resources": {"requests": {"cpu": "10m"}},
        "networkPolicy": {"enabled": true},
    });
    let chart = in_checkout("deploy/chart");
    let install =
        format!("helm install PROJECT {} -n PROJECT-platform --values - --wait --timeout 3m", chart.display());
    site.run_with(&install, &values.to_string()).ok();

    site.tag("1.0.0");
    eventually("the tag is delivered", || site.live("dev") == "1.0.0");
    eventually("both programs have run", || site.value("banner") == "by Helm" && site.value("menu") == "by Kustomize");
    let programs = "git version; sops --version --disable-version-check; tofu version; kubectl version --client";
    towpath.shell(&format!("{programs}; id -u; ! touch /usr/local/file")).ok().says("65532").says("Read-only");
    let (uid, first_pod) = (site.uid("configmap/web"), towpath.pods());

    site.pull();
    site.copy_in(&chart, "services/towpath/helm");
    site.write("services/towpath/metadata.yaml", "namespace: PROJECT-platform\nhelm: {releaseName: PROJECT}\n");
    site.write("services/towpath/values.yaml", &values.to_string());
    site.pin("dev", "towpath", "HEAD");
    site.push();
    let is_in_sync = || site.record("dev.towpath")["status"]["conditions"][0]["status"] == "True";
    eventually("it has taken itself over", is_in_sync);
    assert_eq!(towpath.pods(), first_pod);

    values["env"] = json!({"GREETING": "from Git"});
    site.write("services/towpath/values.yaml", &values.to_string());
    site.push();
    eventually("it has replaced itself", || {
        towpath.shell("echo $GREETING; towpath history").stdout.starts_with("from Git\nTIME")
    });
    towpath
        .shell("towpath history; towpath backup /tmp/backup --only history --data-dir /data")
        .ok()
        .says("tag web-1.0.0");

    let second_pod = towpath.pods();
    site.remove_service("towpath");
    site.push();
    eventually("it has let itself go", || site.record("dev.towpath").is_null());
    site.tag("1.1.0");
    eventually("it still delivers", || site.live("dev") == "1.1.0");
    assert_eq!(towpath.pods(), second_pod);

    site.run("helm uninstall PROJECT -n PROJECT-platform").ok();
    eventually("the server has gone", || towpath.pods().is_empty());
    assert_eq!(site.uid("configmap/web"), uid);
    for kept in ["pvc/PROJECT -n PROJECT-platform", "crd/terraformstates.towpath.dev", "namespace/towpath-system"] {
        assert!(site.has(kept), "{kept}");
    }
    assert_eq!(site.record("dev.web")["status"]["version"], "1.1.0");
}
