//! Small manifests. Each ends in a newline, and has its `metadata` last, so that `annotated` can add to it.

pub fn object(api_version: &str, kind: &str, name: &str, body: &str) -> String {
    format!("apiVersion: {api_version}\nkind: {kind}\n{body}\nmetadata:\n  name: {name}\n")
}

pub fn annotated(object: String, annotations: &str) -> String {
    format!("{object}  annotations: {{{annotations}}}\n")
}

pub fn in_namespace(object: String, namespace: &str) -> String {
    format!("{object}  namespace: {namespace}\n")
}

pub fn config_map(name: &str, value: &str) -> String {
    object("v1", "ConfigMap", name, &format!("data:\n  value: '{value}'"))
}

pub fn secret(name: &str, values: &str) -> String {
    object("v1", "Secret", name, &format!("stringData: {{{values}}}"))
}

pub fn namespace(name: &str) -> String {
    object("v1", "Namespace", name, "")
}

pub fn volume_claim(name: &str, class: &str) -> String {
    object(
        "v1",
        "PersistentVolumeClaim",
        name,
        &format!(
            "spec: {{storageClassName: '{class}', accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Mi}}}}}}"
        ),
    )
}

/// `container` adds to the container's keys, and `spec` to the workload's.
pub fn workload(kind: &str, name: &str, spec: &str, container: &str) -> String {
    let body = format!(
        "spec:\n  {spec}\n  selector: {{matchLabels: {{app: {name}}}}}\n  template:\n    metadata: {{labels: {{app: {name}}}}}\n    spec:\n      terminationGracePeriodSeconds: 0\n      containers:\n      - name: main\n        image: busybox:1.35\n        command: [sleep, '3600']\n        {container}"
    );
    object("apps/v1", kind, name, &body)
}

pub fn deployment(name: &str, replicas: u32) -> String {
    workload("Deployment", name, &format!("replicas: {replicas}"), "")
}

pub fn job(name: &str, script: &str) -> String {
    let pod = format!(
        "{{restartPolicy: Never, containers: [{{name: main, image: 'busybox:1.35', command: [sh, -c, '{script}']}}]}}"
    );
    object("batch/v1", "Job", name, &format!("spec: {{backoffLimit: 0, template: {{spec: {pod}}}}}"))
}

/// In the group `PROJECT.example.com`, served at `v1` and `v2`, with any content and no status subresource.
pub fn definition(kind: &str, scope: &str) -> String {
    let plural = format!("{}s", kind.to_lowercase());
    let version = |name, is_stored| {
        format!(
            "{{name: {name}, served: true, storage: {is_stored}, schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}"
        )
    };
    let spec = format!(
        "spec: {{group: PROJECT.example.com, scope: {scope}, names: {{kind: {kind}, plural: {plural}}}, versions: [{}, {}]}}",
        version("v1", true),
        version("v2", false)
    );
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.PROJECT.example.com"), &spec)
}

pub fn custom(kind: &str, name: &str) -> String {
    object("PROJECT.example.com/v1", kind, name, "spec: {size: 1}")
}

/// A policy that refuses `operation` on ConfigMaps and Secrets in `dev` where `allowed` is false.
pub fn admission_policy(operation: &str, allowed: &str, message: &str) -> [String; 2] {
    let version = "admissionregistration.k8s.io/v1";
    let rules = format!(
        "resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [{operation}], resources: [configmaps, secrets]}}]"
    );
    let namespaces = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: PROJECT-dev}}";
    let validations = format!("validations: [{{expression: \"{allowed}\", messageExpression: \"{message}\"}}]");
    [
        object(
            version,
            "ValidatingAdmissionPolicy",
            "PROJECT",
            &format!("spec: {{matchConstraints: {{{rules}, {namespaces}}}, {validations}}}"),
        ),
        object(
            version,
            "ValidatingAdmissionPolicyBinding",
            "PROJECT",
            "spec: {policyName: PROJECT, validationActions: [Deny]}",
        ),
    ]
}
