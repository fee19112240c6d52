//! Checks a request to run a sequence, and starts its runs or joins those that are open.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{DeliveryState, new_context};
use crate::history::{Cause, Event, EventKind, Run, TaskKind};
use crate::machine::Trigger;
use towpath_config::{DELIVERY, Pin, Sequence, Stage, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, suggest};

/// The limit applies to each service in each stage.
const MAX_OPEN_RUNS: usize = 100;

/// A request to run a sequence, from a person, an event or an alert.
#[derive(Clone, Default)]
pub struct Order {
    pub service: String,
    /// The default is the version that the stage runs.
    pub version: Option<String>,
    /// The default is every stage where the sequence has no trigger.
    pub stage: Option<String>,
    pub sequence: Option<String>,
    /// Whether the run triggers nothing in other stages.
    pub only: bool,
    pub actor: String,
    /// The stages where the actor may deploy. `None` stands for all stages.
    pub permitted: Option<Vec<String>>,
    pub reason: String,
    pub context: Option<String>,
    pub data: Map<String, Value>,
}

impl DeliveryState {
    /// Starts the order's first runs, and returns them. An order that repeats open runs joins them instead.
    pub fn start(&mut self, order: Order) -> Result<Vec<Run>> {
        let sequences = self.sequences_for(&order)?;
        let version = self.version_for(&order, &sequences)?;
        let stages = self.project().stages_of(&order.service, &version);
        if let (Some(stage), Some(stages)) = (&order.stage, &stages)
            && order.only
            && !stages.contains(stage)
        {
            let service = &order.service;
            let name = &version.name;
            let stages = list(stages, 8);
            let problem = Problem::new(format!("{service} {name} is not meant for {stage}: its `stages` are {stages}"));
            return Err(problem.hint("publish a version whose metadata.yaml lists that stage"));
        }
        let asked = Some(self.machine.now());
        let mut known = self.pinned_by_stage(&order.service);
        if let Some(permitted) = &order.permitted {
            known.retain(|stage, _| permitted.contains(stage));
        }

        let repeated = self.repeated_by(&order, &version.name, &sequences);
        if repeated.len() >= sequences.len() && order.data.is_empty() && order.context.is_none() {
            let message = format!("{} asked for it too: {}", order.actor, order.reason);
            for number in &repeated {
                self.machine.update(*number, |machine, run| {
                    run.cause.asked = asked;
                    run.cause.known.clone_from(&known);
                    run.cause.permitted.clone_from(&order.permitted);
                    machine.record(Event::new(EventKind::RunJoined, message.clone()).of_run(run));
                });
                self.machine.bypass_wait(*number, &order.actor, &self.rules);
            }
            self.advance();
            return Ok(self.runs(&repeated));
        }

        for (stage, _) in &sequences {
            self.check_open_run_limit(stage, &order.service)?;
        }
        let Order { actor, reason, permitted, only, .. } = order;
        let cause = Cause { actor, reason, asked, permitted, known, only, stages };
        let context = order.context.map_or_else(new_context, Ok)?;
        let trigger = Trigger { context, service: order.service, version, cause, data: order.data };
        let mut started = Vec::new();
        for (stage, sequence) in &sequences {
            started.push(self.machine.start(&trigger, stage, sequence));
        }
        for number in &started {
            self.machine.bypass_wait(*number, &trigger.cause.actor, &self.rules);
        }
        Ok(self.runs(&started))
    }

    pub(super) fn version_for(&self, order: &Order, sequences: &[(String, Sequence)]) -> Result<Version> {
        match (&order.version, sequences.first()) {
            (Some(name), _) => self.version(&order.service, name),
            (None, Some((stage, sequence))) if !TaskKind::Deployment.is_in(sequence) => {
                Ok(self.pin(stage, &order.service)?.1)
            }
            _ => Err(Problem::new("a sequence that deploys needs a version").hint("name one in `version`")),
        }
    }

    /// Returns the sequences that the order starts, each with the name of its stage.
    pub(super) fn sequences_for(&self, order: &Order) -> Result<Vec<(String, Sequence)>> {
        let shipyard = &self.project().shipyard;
        let name = order.sequence.as_deref().unwrap_or(DELIVERY);
        let Some(stage) = &order.stage else {
            let stages = shipyard.first_stages(name).into_iter();
            let first: Vec<_> =
                stages.filter_map(|stage| Some((stage.to_owned(), shipyard.sequence(stage, name)?))).collect();
            if first.is_empty() {
                return Err(Problem::new(format!("no stage has a `{name}` sequence without a trigger"))
                    .hint("add one to the shipyard, or name a stage with --stage"));
            }
            return Ok(first);
        };
        self.project().known_stage(stage)?;
        let sequence = shipyard.sequence(stage, name).ok_or_else(|| {
            let known = shipyard.sequences().filter(|(of, _)| of == stage).map(|(_, sequence)| sequence.name.as_str());
            Problem::new(format!("stage {stage} has no sequence `{name}`")).hint(suggest(name, known, "sequences"))
        })?;
        Ok(vec![(stage.clone(), sequence)])
    }

    /// Returns the names of the pinned version and the candidate in each stage.
    fn pinned_by_stage(&self, service: &str) -> BTreeMap<String, Vec<String>> {
        let pinned = |stage: &Stage| {
            let pin = Pin::read(&self.project().snapshot, &ServiceId::new(&stage.name, service)).ok()?;
            let names = pin.version.into_iter().chain(pin.candidate).map(|version| version.name);
            Some((stage.name.clone(), names.collect()))
        };
        self.project().stages.iter().filter_map(pinned).collect()
    }

    /// Returns the numbers of the open runs that already do what the order asks for.
    fn repeated_by(&self, order: &Order, version: &str, sequences: &[(String, Sequence)]) -> Vec<i64> {
        let is_the_same = |run: &&Run| {
            run.service == order.service
                && run.version == version
                && run.cause.only == order.only
                && sequences.iter().any(|(stage, sequence)| run.stage == *stage && run.sequence == sequence.name)
        };
        self.open_runs().filter(is_the_same).map(|run| run.number).collect()
    }

    fn check_open_run_limit(&self, stage: &str, service: &str) -> Result<()> {
        if self.open_runs().filter(|run| run.stage == stage && run.service == service).count() < MAX_OPEN_RUNS {
            return Ok(());
        }
        Err(Problem::new(format!("{stage}/{service} has {MAX_OPEN_RUNS} open runs, which is the limit"))
            .hint("end some with `towpath sequence abort`"))
    }
}
