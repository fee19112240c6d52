//! A step as a container, which is the same for every executor.

use serde_json::{Value, json};

use super::step_inputs::StepInputs;
use super::{RunContext, step_inputs};
use towpath_crds::{Step, compact};
use towpath_terraform::RUNNER_USER;

/// The container's name. It is the one that Tekton gives to the container of a step `run`.
pub const NAME: &str = "step-run";
const PRIVATE: &str = "/towpath/run";
const FILES: &str = "/towpath/files";
const WORK: &str = "/towpath/work";

/// `outputs` is the path of the file that the step writes its outputs to.
pub fn of(context: &RunContext, step: &Step, outputs: &str) -> Value {
    let script = format!("{PRIVATE}/script");
    let command = match &step.script {
        Some(text) if text.starts_with("#!") => vec![script],
        Some(_) => vec!["sh".to_owned(), "-e".to_owned(), script],
        None => step.command.clone(),
    };
    // Kubernetes would put a variable in the place of `$(NAME)`.
    let literal = |words: &[String]| words.iter().map(|word| word.replace('$', "$$")).collect::<Vec<_>>();
    let mut places = vec![
        ("TOWPATH_FILES", FILES.to_owned()),
        ("TOWPATH_WORK", WORK.to_owned()),
        ("TOWPATH_OUTPUTS", outputs.to_owned()),
    ];
    if context.spec.claim.is_some() {
        places.push(("KUBECONFIG", format!("{PRIVATE}/kubeconfig")));
    }
    let user = step.run_as_user.or(step.image.is_none().then_some(RUNNER_USER));
    let security = match user.filter(|user| *user != 0) {
        Some(_) => {
            json!({"runAsUser": user, "runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}})
        }
        None => json!({"runAsUser": user, "allowPrivilegeEscalation": false}),
    };
    compact(&json!({
        "image": step.image.as_ref().unwrap_or(&context.settings.image),
        "imagePullPolicy": step.image.is_none().then_some("IfNotPresent"),
        "command": literal(&command),
        "args": literal(&step.args),
        "workingDir": step.image.is_none().then_some(WORK),
        "env": places.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>(),
        "envFrom": [{"secretRef": {"name": step_inputs::variables_secret(context, step)}}],
        "resources": step.resources,
        "securityContext": security,
        "volumeMounts": [
            {"name": "run", "mountPath": PRIVATE, "readOnly": true},
            // Below the volume's root there are none of the links by which the kubelet swaps its content.
            {"name": "files", "mountPath": FILES, "subPath": "files"},
            {"name": "work", "mountPath": WORK},
        ],
    }))
}

/// The Secret of the step's variables is mounted too, since a Pod quietly waits for a volume's Secret to exist.
pub fn volumes(context: &RunContext, inputs: &StepInputs, step: &Step) -> Value {
    let mut own = vec![json!({"key": step_inputs::KUBECONFIG_KEY, "path": "kubeconfig", "mode": 0o444})];
    if step.script.is_some() {
        own.push(json!({"key": step_inputs::script_key(step), "path": "script", "mode": 0o555}));
    }
    let variables = json!({"name": step_inputs::variables_secret(context, step), "items": [{"key": "TOWPATH_STEP", "path": "step"}]});
    let files = if inputs.files.is_empty() {
        json!({"name": "files", "emptyDir": {}})
    } else {
        json!({"name": "files", "projected": {"sources": inputs.files}})
    };
    json!([
        {"name": "run", "projected": {"sources": [{"secret": {"name": context.prefix, "items": own}}, {"secret": variables}]}},
        files,
        {"name": "work", "emptyDir": {}},
    ])
}

pub fn account(context: &RunContext) -> Option<String> {
    context
        .spec
        .service_account_name
        .clone()
        .or((context.target.as_admin == Some(true)).then(|| context.prefix.clone()))
}

pub fn pod_settings(context: &RunContext) -> Value {
    json!({
        "automountServiceAccountToken": account(context).is_some(),
        "enableServiceLinks": false,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
    })
}

pub fn annotations() -> Value {
    json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"})
}
