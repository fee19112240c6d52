//! The default executor: one Pod for each attempt at a step.

use chrono::Utc;
use serde_json::{Value, json};

use super::executor::{Executor, Observed};
use super::step_inputs::StepInputs;
use super::{RunContext, container, max_run_duration, pod_state};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::{RunPhase, WorkflowStatus};
use towpath_kube::Resource;

const STEP_LABEL: &str = "towpath.dev/step";
const ATTEMPT_LABEL: &str = "towpath.dev/attempt";
/// The kubelet copies this file into the Pod's status.
const OUTPUTS: &str = "/towpath/outputs";
const GRACE_SECONDS: u64 = 10;

pub struct Pods;

impl Executor for Pods {
    async fn observe(&self, context: &RunContext<'_>) -> Result<Observed> {
        let pods = context.list_created(Resource::pods()).await?;
        let mut observed = Observed::default();
        for pod in &pods {
            let step = context.spec.steps.iter().find(|step| pod.label(STEP_LABEL) == Some(&step.name));
            let Some(step) = step else { continue };
            let Some(number) = pod.label(ATTEMPT_LABEL).and_then(|text| text.parse::<u8>().ok()) else { continue };
            let mut attempt = pod_state::attempt(pod, step, Utc::now());
            if attempt.phase == RunPhase::Succeeded {
                pod_state::read_outputs(&mut attempt, pod_state::container(pod).text("/state/terminated/message"));
            }
            let attempts = observed.attempts.entry(step.name.clone()).or_default();
            attempts.resize(attempts.len().max(usize::from(number) + 1), None);
            attempts[usize::from(number)] = Some(attempt);
        }
        Ok(Observed { pods, ..observed })
    }

    async fn start(
        &self,
        context: &RunContext<'_>,
        inputs: &StepInputs,
        status: &mut WorkflowStatus,
        observed: &Observed,
        due: &[(usize, usize)],
    ) -> Result<()> {
        let is_archived =
            |pod: &&Value| status.attempts().any(|attempt| attempt.pod == pod.name() && attempt.log.is_some());
        for pod in observed.pods.iter().filter(is_archived).filter(|pod| !pod.is_terminating()) {
            context.cluster.objects(Resource::pods()).delete(pod).await?;
        }
        for (index, number) in due {
            let step = &context.spec.steps[*index];
            // Two attempts never overlap.
            if observed.pods.iter().any(|pod| pod.label(STEP_LABEL) == Some(&step.name)) {
                continue;
            }
            let mut container = container::of(context, step, OUTPUTS);
            container["name"] = container::NAME.into();
            container["terminationMessagePath"] = OUTPUTS.into();
            let mut spec = container::pod_settings(context);
            spec["containers"] = json!([container]);
            spec["volumes"] = container::volumes(context, inputs, step);
            spec["restartPolicy"] = "Never".into();
            spec["terminationGracePeriodSeconds"] = GRACE_SECONDS.into();
            spec["serviceAccountName"] = json!(container::account(context));
            spec["activeDeadlineSeconds"] = max_run_duration(context.spec).as_secs().into();
            let metadata = json!({"labels": {STEP_LABEL: step.name, ATTEMPT_LABEL: number.to_string()}, "annotations": container::annotations()});
            let name = context.name(&format!("{}-{number}", step.name));
            context
                .create(context.cluster, Resource::pods(), &name, json!({"metadata": metadata, "spec": spec}))
                .await?;
        }
        Ok(())
    }

    async fn remove(&self, context: &RunContext<'_>) -> Result<bool> {
        context.remove(context.cluster, Resource::pods(), &context.target.namespace).await
    }
}
