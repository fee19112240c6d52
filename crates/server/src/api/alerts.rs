//! Receives Alertmanager's webhook, and starts a remediation for each new alert.

use std::collections::BTreeMap;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use super::{Answer, Api, Caller, Operation, Permission, Route, Target};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_delivery::history::{History, Run, RunFilter};
use towpath_delivery::{DeliveryState, Order, uuid};

const SEQUENCE: &str = "remediation";
const MAX_ALERTS: usize = 100;

/// Start the sequence `remediation` for each alert that has begun to fire. The body is that of Alertmanager's webhook.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReceiveAlerts {
    project: String,
    alerts: Vec<Alert>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Alert {
    status: String,
    /// It needs `stage` and `service`. `alertname` is the problem's title, and `rootCause` its root cause.
    labels: BTreeMap<String, String>,
    starts_at: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Remediations {
    runs: Vec<Run>,
    /// Why each other alert started nothing.
    ignored: Vec<String>,
}

impl Operation for ReceiveAlerts {
    type Output = Remediations;

    fn route() -> Route {
        Route::new(Method::POST, "/api/v1/projects/{project}/alerts", Permission::Deploy).checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Remediations> {
        let history = api.history(&self.project).await?;
        let mut answer = Remediations::default();
        if self.alerts.len() > MAX_ALERTS {
            let problem = Problem::new(format!("there are more than the limit of {MAX_ALERTS} alerts"));
            return Err(problem.hint(format!("set `max_alerts: {MAX_ALERTS}` in the receiver")).into());
        }
        for alert in &self.alerts {
            match alert.remediate(api, &history, &caller).await {
                Ok(runs) => answer.runs.extend(runs),
                // Alertmanager sends the alerts again only if it gets a server error.
                Err(problem) if problem.is_transient => return Err(problem.into()),
                Err(problem) => answer.ignored.push(problem.about(alert.label("alertname")).to_string()),
            }
        }
        caller.conceal_runs(&mut answer.runs);
        Ok(answer)
    }
}

impl Alert {
    fn label(&self, name: &str) -> String {
        self.labels
            .get(name)
            .map(|value| value.chars().filter(|c| !c.is_control()).take(200).collect())
            .unwrap_or_default()
    }

    async fn remediate(&self, api: &Api, history: &History, caller: &Caller) -> Result<Vec<Run>> {
        let [project, stage, service, title] =
            ["project", "stage", "service", "alertname"].map(|name| self.label(name));
        // Alertmanager repeats an alert while it fires. Each repeat gets the same context, and so can be recognized.
        let context = Some(uuid(&[history.project(), &json!(self.labels).to_string(), &self.starts_at]));
        if self.status != "firing" || !(project.is_empty() || project == history.project()) {
            return Err(Problem::new("it is not firing, or is another project's"));
        }
        if stage.is_empty() || service.is_empty() {
            let problem = Problem::new("it lacks the label `stage` or `service`").hint("add both to its rule");
            tracing::warn!(alert = title, "{problem}");
            return Err(problem);
        }
        let same_alert = RunFilter { context: context.clone(), ..RunFilter::default() };
        if !history.runs(&same_alert, None, 1).await?.is_empty() {
            return Err(Problem::new("it has had its remediation"));
        }
        caller.require(Permission::Deploy, Some(&stage)).map_err(|refusal| Problem::new(refusal.message))?;
        let problem = json!({"problemTitle": title, "rootCause": self.label("rootCause")});
        let id = ServiceId::new(&stage, &service);
        let actor = caller.name.clone();
        let reason = format!("alert {title}");
        let stage = Some(stage);
        let sequence = Some(SEQUENCE.to_owned());
        let data = Map::from_iter([("problem".to_owned(), problem)]);
        let permitted = caller.stages_with(Permission::Deploy);
        let order = Order { service, stage, sequence, actor, permitted, reason, context, data, ..Order::default() };
        let caller = caller.clone();
        let start = move |state: &mut DeliveryState| {
            if state.open_runs().any(|run| run.service_id() == id && run.sequence == SEQUENCE) {
                return Err(Problem::new(format!("a remediation of {id} is under way")));
            }
            let checked_start = || {
                let allowed = caller.require_for(&state.impacts_of_order(&order)?, "give the alerts' token that role");
                allowed.map_err(|refusal| Problem::new(refusal.message))?;
                state.start(order)
            };
            checked_start().inspect_err(|problem| tracing::warn!(alert = title, "{problem}"))
        };
        api.delivery.ask(start).await
    }
}
