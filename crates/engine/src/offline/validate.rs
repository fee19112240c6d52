//! Finds a repository's problems, in what the stages pin and in what they would get from the head.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::{Render, render, render_each};
use towpath_config::{self as config, ClusterRef, Placement, Project, Slo, Source};
use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_core::problem::{Location, Problem, Result, Severity};
use towpath_git::CONFIG_FOLDER;
use towpath_io::threads::blocking;
use towpath_kube::Scope;
use towpath_plan::is_bare_namespace;
use towpath_render::{Declared, Environment, Rendered, Renderer};

const MAX_CONFLICTS: usize = 200;

/// Every problem, each once: in what the stages pin, and in each service as it is at the head.
pub async fn validate(renderer: &Renderer, project: Arc<Project>, scope: &Scope) -> Result<Vec<Problem>> {
    let pinned = render(renderer, &project, scope).await;
    let mut problems = project.warnings.clone();
    problems.extend(pinned.iter().flat_map(|(_, rendered)| problems_of(rendered)));

    let whole = project.clone();
    let narrowed = scope.clone();
    let (at_head, unread) = blocking(move || {
        let at_head = heads(&whole, &whole.services, &Scope::default());
        let mut unread = config::unread_files(&whole, &at_head);
        unread.extend(objective_problems(&whole, &at_head, &narrowed));
        unread.extend(config::task_file_problems(&whole));
        unread.extend(unrunnable_tasks(&whole, &at_head, &narrowed));
        (at_head, unread)
    })
    .await?;
    problems.extend(unread);
    let unpinned = render_each(renderer, worth_rendering(&project, at_head, scope), &Environment::offline()).await;
    problems.extend(problems_at_head(&project, &unpinned));
    if *scope == Scope::default() {
        problems.extend(idle_patches(&pinned));
    }
    problems.extend(conflicts(&project, &pinned, &unpinned));
    Ok(each_once(problems))
}

/// The problems of the services in `scope` as they are at the head, whatever the stages pin, and their renders.
pub async fn validate_head(
    renderer: &Renderer,
    project: Arc<Project>,
    scope: &Scope,
) -> Result<(Vec<Problem>, Vec<Render>)> {
    let whole = project.clone();
    let narrowed = scope.clone();
    let (at_head, mut problems) = blocking(move || {
        let at_head = heads(&whole, &whole.services, &narrowed);
        let mut problems = objective_problems(&whole, &at_head, &narrowed);
        let folder = narrowed.service.as_deref().map(config::service_folder).unwrap_or_default();
        let is_its_own = |problem: &Problem| {
            problem.location.as_ref().is_some_and(|place| towpath_git::is_within(&place.file, &folder))
        };
        problems.extend(config::task_file_problems(&whole).into_iter().filter(is_its_own));
        problems.extend(unrunnable_tasks(&whole, &at_head, &narrowed));
        (at_head, problems)
    })
    .await?;
    let renders = render_each(renderer, at_head.into_iter().map(Arc::new).collect(), &Environment::offline()).await;
    problems.extend(problems_at_head(&project, &renders));
    Ok((each_once(problems), renders))
}

/// The problems in `paths` that no stage's render would show: in the services that no stage runs at the head, in their
/// objectives, and in files that nothing reads.
pub async fn validate_edits(
    (renderer, environment): (&Renderer, &Environment),
    project: Arc<Project>,
    paths: Vec<String>,
    may_render: impl Fn(&Placement) -> bool,
) -> Result<Vec<Problem>> {
    let whole = project.clone();
    let (mut at_head, mut problems) = blocking(move || {
        let mut services = whole.services_with(&paths);
        // Every service reads the shared objectives, so any one shows what is wrong with them.
        if paths.iter().any(|path| path.contains("/sl")) {
            services.extend(whole.services.first().cloned());
        }
        let at_head = heads(&whole, &services, &Scope::default());
        let mut problems = config::unread_files(&whole, &at_head);
        problems.extend(objective_problems(&whole, &at_head, &Scope::default()));
        if paths.iter().any(|path| path.contains("/workflows/") || path.contains("/remediation.")) {
            problems.extend(config::task_file_problems(&whole));
        }
        let paths: HashSet<&String> = paths.iter().collect();
        problems.retain(|problem| problem.location.as_ref().is_some_and(|place| paths.contains(&place.file)));
        (at_head, problems)
    })
    .await?;
    at_head.retain(may_render);
    let renders = render_each(renderer, worth_rendering(&project, at_head, &Scope::default()), environment).await;
    problems.extend(problems_at_head(&project, &renders));
    Ok(each_once(problems))
}

/// Each of `services` as it is at the head, in each stage within `scope`.
fn heads(project: &Project, services: &BTreeSet<String>, scope: &Scope) -> Vec<Placement> {
    let pairs = project.stages.iter().flat_map(|stage| services.iter().map(move |service| (stage, service)));
    let covered = pairs.filter(|(stage, service)| scope.covers(&ServiceId::new(&stage.name, service)));
    covered.filter_map(|(stage, service)| project.at_head(stage, service)).collect()
}

fn problems_at_head(project: &Project, renders: &[Render]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (placement, rendered) in renders {
        problems.extend(problems_of(rendered).map(|problem| before_delivery(project, placement, problem)));
    }
    problems
}

fn objective_problems(project: &Project, at_head: &[Placement], scope: &Scope) -> Vec<Problem> {
    let of_one = |placement: &Placement| {
        let mut problems = Vec::new();
        Slo::find(&project.snapshot, &placement.id, None, &mut problems);
        problems
    };
    at_head.iter().filter(|placement| scope.covers(&placement.id)).flat_map(of_one).collect()
}

fn unrunnable_tasks(project: &Project, at_head: &[Placement], scope: &Scope) -> Vec<Problem> {
    let covered: Vec<&Placement> = at_head.iter().filter(|placement| scope.covers(&placement.id)).collect();
    config::workflow::unrunnable_tasks(project, &covered)
}

fn each_once(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort_by(|a, b| (&a.location, &a.message, a.severity).cmp(&(&b.location, &b.message, b.severity)));
    problems.dedup_by(|a, b| (&a.location, &a.message) == (&b.location, &b.message));
    problems
}

/// A shared patch need not match in each service, but one that matches in none is a mistake.
fn idle_patches(renders: &[Render]) -> Vec<Problem> {
    let mut has_matched: BTreeMap<&Location, bool> = BTreeMap::new();
    for (_, rendered) in renders {
        let Ok(rendered) = rendered else { return Vec::new() };
        for (place, matches) in &rendered.shared_patches {
            *has_matched.entry(place).or_default() |= matches;
        }
    }
    let warning = Problem::warning("this patch matches no object of any service").hint("check its kind and name");
    has_matched
        .into_iter()
        .filter(|(_, has_matched)| !has_matched)
        .map(|(place, _)| warning.clone().at(place.clone()))
        .collect()
}

fn problems_of(rendered: &Result<Rendered, Vec<Problem>>) -> impl Iterator<Item = Problem> {
    rendered.as_ref().map_or_else(|problems| problems, |rendered| &rendered.warnings).iter().cloned()
}

/// The head of a service, in each stage that pins something else, or in one stage if it is in none.
fn worth_rendering(project: &Project, at_head: Vec<Placement>, scope: &Scope) -> Vec<Arc<Placement>> {
    let mut unplaced: BTreeSet<&String> = project.services.iter().collect();
    for id in project.placements.keys() {
        unplaced.remove(&id.service);
    }
    let is_worth_it = |head: &Placement| match project.placements.get(&head.id) {
        Some(pinned) => pinned.digest() != head.digest() || head.digest().is_none(),
        None => unplaced.remove(&head.id.service),
    };
    at_head.into_iter().filter(|head| scope.covers(&head.id)).filter(is_worth_it).map(Arc::new).collect()
}

/// A stage's overrides are written for the version that it pins, and a chart that no stage has yet may lack values.
fn before_delivery(project: &Project, placement: &Placement, problem: Problem) -> Problem {
    let is_in_a_stage =
        problem.location.as_ref().is_some_and(|place| place.file.starts_with(&format!("{CONFIG_FOLDER}/stages/")));
    let is_chart = placement.inputs.as_ref().is_ok_and(|inputs| matches!(inputs.source, Source::Helm(_)));
    let is_premature = is_in_a_stage
        || (is_chart && !project.placements.contains_key(&placement.id) && problem.message.contains("execution error"));
    if is_premature { Problem { severity: Severity::Warning, ..problem } } else { problem }
}

/// The objects that two services declare on one cluster, unless the head shows that one is moving between them.
pub fn conflicts(project: &Project, pinned: &[Render], at_head: &[Render]) -> Vec<Problem> {
    let at_head: HashMap<&ServiceId, &Rendered> =
        at_head.iter().filter_map(|(placement, rendered)| Some((&placement.id, rendered.as_ref().ok()?))).collect();
    let gives_it_up = |service: &ServiceId, id: &ObjectId| match at_head.get(service) {
        Some(rendered) => rendered.all().all(|object| object.value.id() != *id),
        None => !service.is_stage() && !project.services.contains(&service.service),
    };
    let mut first: BTreeMap<(ClusterRef, ObjectId), (&ServiceId, &Declared)> = BTreeMap::new();
    let mut problems = Vec::new();
    let mut clashes = HashSet::new();
    for (placement, rendered) in pinned {
        let (Ok(rendered), Some(cluster), me) = (rendered, project.cluster_of(placement), &placement.id) else {
            continue;
        };
        for object in rendered.all().filter(|object| !is_bare_namespace(me, &object.value)) {
            let id = object.value.id();
            let (other, theirs) = *first.entry((cluster.clone(), id.clone())).or_insert((me, object));
            let is_a_move = || other.stage == me.stage && gives_it_up(other, &id) != gives_it_up(me, &id);
            // Two services clash alike in every stage that has both, and once is enough.
            let clash = || (&other.service, &me.service, id.kind.clone(), id.name.clone());
            if other != me && !is_a_move() && problems.len() < MAX_CONFLICTS && clashes.insert(clash()) {
                let hint = if other.stage == me.stage {
                    "keep it in one of them"
                } else {
                    "the stages share a cluster: leave its namespace out, name it per stage, or keep it in one stage"
                };
                let problem = Problem::new(format!("both {other} ({}) and {me} declare {id}", theirs.location()));
                problems.push(problem.at(object.location()).hint(hint));
            }
        }
    }
    problems
}
