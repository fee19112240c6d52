//! Renders pages. Every value is escaped, and no template marks one as safe.

use std::sync::LazyLock;

use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde_json::json;

use super::pages::actions::role_for;
use super::{assets, filters, links};
use crate::api::Refusal;
use towpath_io::threads::blocking;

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
    environment.add_function("link", links::link);
    environment.add_function("role_for", role_for);
    filters::add_to(&mut environment);
    environment
}

/// Removes null fields, because a template prints nothing for a missing field but prints a word for a null.
fn drop_nulls(data: &mut serde_json::Value) {
    match data {
        serde_json::Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for value in fields.values_mut() {
                drop_nulls(value);
            }
        }
        serde_json::Value::Array(items) => {
            for item in items {
                drop_nulls(item);
            }
        }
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
}
