//! Renders pages. Every value is escaped, and no template marks one as safe.

use std::sync::LazyLock;

use axum::response::{Html, IntoResponse, Response};
use chrono::{DateTime, Utc};
use http::StatusCode;
use minijinja::value::Serde;
use minijinja::{Environment, State, UndefinedBehavior, Value};
use serde_json::json;
use url::form_urlencoded;

use super::assets;
use super::pages::actions::role_for;
use crate::api::Refusal;
use crate::history::Time;
use crate::threads::blocking;
use crate::wording::count;

macro_rules! templates {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("templates/", $name)))),*]
    };
}

const TEMPLATES: &[(&str, &str)] = &templates![
    "action.html",
    "board.html",
    "commit.html",
    "error.html",
    "evaluation.html",
    "graph.html",
    "history.html",
    "infrastructure.html",
    "layout.html",
    "logs.html",
    "parts.html",
    "plan.html",
    "projects.html",
    "run.html",
    "service.html",
    "shipyard.html",
    "sign-in.html",
    "state.html",
    "workflow.html"
];

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment);

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment
        .set_loader(|name| Ok(TEMPLATES.iter().find(|(known, _)| *known == name).map(|(_, text)| (*text).to_owned())));
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment.add_global("assets", assets::revision());
    environment.add_function("link", link);
    environment.add_function("role_for", role_for);
    environment
        .add_filter("ago", |time: String| read_time(&time).map(|time| ago(time, Utc::now())).unwrap_or_default());
    environment.add_filter("until", until);
    environment.add_filter("clock", clock);
    environment.add_filter("count", |number: usize, noun: String| count(number, &noun));
    environment.add_filter("figure", figure);
    environment.add_filter("clip", clip);
    environment.add_filter("plain", plain);
    environment
}

pub fn path(project: &str, segments: &[&str]) -> String {
    let encode =
        |segment: &&str| form_urlencoded::byte_serialize(segment.as_bytes()).collect::<String>().replace('+', "%20");
    ["", "p", project].iter().chain(segments).map(encode).collect::<Vec<_>>().join("/")
}

/// `link(["services", name], {"tab": "plan"})` is a page of the project. Blank fields are left out.
fn link(state: &State, segments: Value, query: Option<Value>) -> Result<String, minijinja::Error> {
    let segments: Vec<String> = segments.try_iter()?.map(|segment| segment.to_string()).collect();
    let project = state.lookup("project").unwrap_or_default().to_string();
    let (query, mut fields) = (query.unwrap_or_default(), form_urlencoded::Serializer::new(String::new()));
    for name in query.try_iter()? {
        let value = query.get_item(&name)?;
        if value.is_true() {
            fields.append_pair(&name.to_string(), &value.to_string());
        }
    }
    let path = path(&project, &segments.iter().map(String::as_str).collect::<Vec<_>>());
    Ok(format!("{path}?{}", fields.finish()).trim_end_matches('?').to_owned())
}

fn read_time(text: &str) -> Option<Time> {
    DateTime::parse_from_rfc3339(text).ok().map(|time| time.to_utc())
}

fn span(seconds: i64) -> String {
    match seconds {
        ..90 => format!("{seconds} s"),
        90..5400 => format!("{} min", (seconds + 30) / 60),
        5400..172_800 => format!("{} h", (seconds + 1800) / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

fn ago(time: Time, now: Time) -> String {
    match (now - time).num_seconds() {
        ahead @ ..0 => format!("in {}", span(-ahead)),
        0..60 => "just now".to_owned(),
        60..90 => "1 min ago".to_owned(),
        past => format!("{} ago", span(past)),
    }
}

/// How long from `start` to `end`, or else to now.
fn until(start: String, end: Option<String>) -> String {
    let end = end.as_deref().and_then(read_time).unwrap_or_else(Utc::now);
    read_time(&start).map(|start| span((end - start).num_seconds().max(0))).unwrap_or_default()
}

fn clock(time: String) -> String {
    read_time(&time).map(|time| time.format("%Y-%m-%d %H:%M:%S UTC").to_string()).unwrap_or_default()
}

/// To four significant digits, and with all whole ones.
fn figure(number: f64) -> String {
    let decimals = if number == 0.0 { 0.0 } else { (3.0 - number.abs().log10().floor()).clamp(0.0, 12.0) };
    let text = format!("{number:.*}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

fn clip(text: String, most: usize) -> String {
    if text.chars().count() > most { format!("{text:.*}…", most.saturating_sub(1)) } else { text }
}

/// Line by line, since an escape that never ends would swallow all that follows it.
fn plain(text: String) -> String {
    text.split('\n').map(|line| anstream::adapter::strip_str(line).to_string()).collect::<Vec<_>>().join("\n")
}

/// What is absent prints as nothing, where a null would print as a word.
fn drop_nulls(data: &mut serde_json::Value) {
    match data {
        serde_json::Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

pub async fn respond(code: u16, template: &'static str, mut data: serde_json::Value) -> Response {
    let render = move || {
        drop_nulls(&mut data);
        ENVIRONMENT.get_template(template)?.render(Serde(&data))
    };
    let rendered = blocking(render).await.map_err(|problem| problem.message);
    match rendered.and_then(|page| page.map_err(|error| error.to_string())) {
        Ok(page) => (StatusCode::from_u16(code).unwrap_or_default(), Html(page)).into_response(),
        Err(cause) => {
            tracing::error!("cannot render {template}: {cause}; please report this");
            (StatusCode::INTERNAL_SERVER_ERROR, "This page cannot be shown. The server's log says why.\n")
                .into_response()
        }
    }
}

pub async fn refuse(refusal: Refusal) -> Response {
    respond(refusal.code, "error.html", json!({"refusal": refusal})).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_template_parses_and_none_lifts_the_escaping() {
        for (name, text) in TEMPLATES {
            ENVIRONMENT.get_template(name).unwrap();
            assert!(!text.replace(' ', "").contains("|safe") && !text.contains("autoescape"), "{name}");
        }
    }

    #[test]
    fn a_name_cannot_leave_its_place_in_a_link() {
        let data = json!({"project": "shop", "name": "a/b?c d"});
        let text = ENVIRONMENT.render_str("{{ link(['services', name], {'stage': name, 'tab': ''}) }}", Serde(&data));
        assert_eq!(text.unwrap(), "/p/shop/services/a%2Fb%3Fc%20d?stage=a%2Fb%3Fc+d");
    }

    #[test]
    fn a_button_gives_way_to_the_role_that_it_needs() {
        let template = "{% import 'parts.html' as ui %}{{ ui.act('approve', 'Approve', {'run': 'a'}, stage=name) }}";
        let render = |everywhere: bool, name: &str| {
            let roles = json!({"approver": {"everywhere": everywhere, "stages": ["dev"]}});
            let data = json!({"project": "shop", "here": "/", "name": name, "roles": roles});
            ENVIRONMENT.render_str(template, Serde(&data)).unwrap()
        };
        assert!(render(false, "dev").starts_with("<a ") && render(true, "prod").starts_with("<a "));
        assert_eq!(render(false, "prod"), "<span class=\"muted\">Approve needs the role approver in prod.</span>");
    }

    #[test]
    fn an_escape_that_never_ends_takes_only_the_rest_of_its_line() {
        assert_eq!(plain("title \x1b]0;x\n\x1b[31mERROR\x1b[0m\n".to_owned()), "title \nERROR\n");
    }

    #[test]
    fn figures_keep_four_digits() {
        assert_eq!(
            [0.0, 100.0, 0.000_123_456, 12.3456, -123_456.7].map(figure),
            ["0", "100", "0.0001235", "12.35", "-123457"]
        );
    }
}
