//! Builds the repository that most benchmarks use, and serves its remote.

use std::process::Stdio;

use crate::Result;
use crate::harness::{Bench, Server, free_address};

pub const GIT: &str =
    "git -c user.name=bench -c user.email=bench@localhost -c commit.gpgSign=false -c tag.gpgSign=false -c gc.auto=0";
pub const SHIPYARD: &str =
    "apiVersion: spec.keptn.sh/0.2.3\nkind: Shipyard\nmetadata: {name: fleet}\nspec: {stages: [{name: dev}]}\n";

pub fn objects(name: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}}}
spec:
  replicas: 0
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      serviceAccountName: {name}
      containers: [{{name: app, image: 'busybox:1.35', ports: [{{containerPort: 8080}}]}}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {{name: {name}}}
---
apiVersion: v1
kind: Service
metadata: {{name: {name}}}
spec: {{selector: {{app: {name}}}, ports: [{{port: 80, targetPort: 8080}}]}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{name: {name}}}
spec:
  rules:
    - host: {name}.example.com
      http: {{paths: [{{path: /, pathType: Prefix, backend: {{service: {{name: {name}, port: {{number: 80}}}}}}}}]}}
"
    )
}

impl Bench {
    pub fn write_repository(&self) -> Result<()> {
        self.write(".keptn/shipyard.yaml", SHIPYARD)?;
        let mut all = Vec::new();
        for name in (0..self.services).map(|number| format!("app-{number}")) {
            self.write(&format!(".keptn/services/{name}/manifests/app.yaml"), &objects(&name))?;
            self.write(&format!(".keptn/stages/dev/{name}/metadata.yaml"), "version: HEAD\n")?;
            all.push(objects(&name));
        }
        self.write("all.yaml", &all.join("---\n"))
    }

    pub fn git(&self, arguments: &str) -> Result<String> {
        self.output(&format!("{GIT} {arguments}"))
    }

    pub fn commit(&self) -> Result<()> {
        for line in ["init -q -b main", "add .keptn", "commit -qm change"] {
            self.git(line)?;
        }
        Ok(())
    }

    /// Serves an empty `origin` with Git's own server, on loopback. Returns its URL and the server.
    pub fn start_remote(&self) -> Result<(String, Server)> {
        let address = free_address()?;
        let folder = self.folder.path().display();
        let url = format!("git://{address}/remote.git");
        for line in ["init -q -b main", "init -q -b main --bare remote.git", &format!("remote add origin {url}")] {
            self.git(line)?;
        }
        self.git("-C remote.git config receive.autogc false")?;
        let flags = format!(
            "--listen=127.0.0.1 --port={} --base-path={folder} --export-all --enable=receive-pack",
            address.port()
        );
        // `git daemon` would leave this process behind when it is killed, so it is started directly.
        let mut daemon = self.command(&format!("{}/git-daemon {flags}", self.git("--exec-path")?.trim()));
        let daemon = Server(daemon.stderr(Stdio::null()).spawn()?);
        self.await_output("Git's server", "git ls-remote origin", |_| true)?;
        Ok((url, daemon))
    }
}
