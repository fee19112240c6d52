//! The default executor: one Pod for each attempt at a step.

use chrono::Utc;
use serde_json::{Value, json};

use super::executor::{Executor, Observed};
use super::supplies::Supplies;
use super::{Site, container, longest_life, pod_state};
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
    async fn observe(&self, site: &Site<'_>) -> Result<Observed> {
        let (pods, mut seen) = (site.made(Resource::pods()).await?, Observed::default());
        for pod in &pods {
            let step = site.spec.steps.iter().find(|step| pod.label(STEP_LABEL) == Some(&step.name));
            let Some((step, number)) = step.zip(pod.label(ATTEMPT_LABEL).and_then(|text| text.parse::<u8>().ok()))
            else {
                continue;
            };
            let mut attempt = pod_state::attempt(pod, step, Utc::now());
            if attempt.phase == RunPhase::Succeeded {
                pod_state::read_outputs(&mut attempt, pod_state::container(pod).text("/state/terminated/message"));
            }
            let attempts = seen.attempts.entry(step.name.clone()).or_default();
            attempts.resize(attempts.len().max(usize::from(number) + 1), None);
            attempts[usize::from(number)] = Some(attempt);
        }
        Ok(Observed { pods, ..seen })
    }

    async fn start(
        &self,
        site: &Site<'_>,
        supplies: &Supplies,
        status: &mut WorkflowStatus,
        seen: &Observed,
        due: &[(usize, usize)],
    ) -> Result<()> {
        let is_archived =
            |pod: &&Value| status.attempts().any(|attempt| attempt.pod == pod.name() && attempt.log.is_some());
        for pod in seen.pods.iter().filter(is_archived).filter(|pod| !pod.is_terminating()) {
            site.cluster.objects(Resource::pods()).delete(pod).await?;
        }
        for (index, number) in due {
            let step = &site.spec.steps[*index];
            // Two attempts never overlap.
            if seen.pods.iter().any(|pod| pod.label(STEP_LABEL) == Some(&step.name)) {
                continue;
            }
            let mut container = container::of(site, step, OUTPUTS);
            (container["name"], container["terminationMessagePath"]) = (container::NAME.into(), OUTPUTS.into());
            let mut spec = container::pod_settings(site);
            (spec["containers"], spec["volumes"]) = (json!([container]), container::volumes(site, supplies, step));
            (spec["restartPolicy"], spec["terminationGracePeriodSeconds"]) = ("Never".into(), GRACE_SECONDS.into());
            (spec["serviceAccountName"], spec["activeDeadlineSeconds"]) =
                (json!(container::account(site)), longest_life(site.spec).as_secs().into());
            let metadata = json!({"labels": {STEP_LABEL: step.name, ATTEMPT_LABEL: number.to_string()}, "annotations": container::annotations()});
            let name = site.name(&format!("{}-{number}", step.name));
            site.make(site.cluster, Resource::pods(), &name, json!({"metadata": metadata, "spec": spec})).await?;
        }
        Ok(())
    }

    async fn remove(&self, site: &Site<'_>) -> Result<bool> {
        site.remove(site.cluster, Resource::pods(), &site.target.namespace).await
    }
}
