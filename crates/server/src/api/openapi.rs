//! The OpenAPI document, made from the operations' own types.

use std::env;

use http::Method;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::records::STREAM_PATH;
use super::{Answer, Api, Caller, Hub, Operation, Permission, Refusal, Route, Target, Visitor, each_operation};
use towpath_core::object::Object;
use towpath_delivery::history::Event;

/// Describe this API.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetOpenApi {}

impl Operation for GetOpenApi {
    type Output = Value;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/openapi.json", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::default()
    }

    fn answer_for_server(&self, _: &Hub, _: &Caller) -> Option<Value> {
        Some(document())
    }

    async fn run(self, _: &Api, _: Caller) -> Answer<Value> {
        Ok(document())
    }
}

struct Writer {
    generator: SchemaGenerator,
    paths: Value,
}

fn document() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut writer = Writer { generator: settings.into_generator(), paths: json!({}) };
    each_operation(&mut writer);
    writer.add_stream();
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Towpath", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"bearer": []}, {"keptn": []}],
        "paths": writer.paths,
        "components": {
            "schemas": writer.generator.take_definitions(true),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "keptn": {"type": "apiKey", "in": "header", "name": "x-token"},
            },
        },
    })
}

impl Writer {
    fn responses(&mut self, code: u16, media_type: &str, schema: Value) -> Value {
        let refusal = json!({"application/json": {"schema": self.generator.subschema_for::<Refusal>()}});
        json!({
            code.to_string(): {"description": "Success.", "content": {media_type: {"schema": schema}}},
            "default": {
                "description": "400: malformed. 401: no valid token. 403: not allowed. 404: unknown. 413: too large. 422: refused. 503: try again.",
                "content": refusal,
            },
        })
    }

    fn add_stream(&mut self) {
        let event = self.generator.subschema_for::<Event>().into();
        self.paths[STREAM_PATH]["get"] = json!({
            "operationId": "FollowEvents",
            "description": "Follow events as they happen. Each server-sent event has an Event as its data, and its number as its id.",
            "x-permission": Permission::View,
            "parameters": [
                {"name": "project", "in": "path", "required": true, "schema": {"type": "string"}},
                {"name": "Last-Event-ID", "in": "header", "description": "Start after this event.", "schema": {"type": "integer"}},
            ],
            "responses": self.responses(200, "text/event-stream", event),
        });
    }
}

impl Visitor for Writer {
    fn visit<O: Operation>(&mut self) {
        let route = O::route();
        let mut input = Value::from(O::json_schema(&mut self.generator));
        let in_path: Vec<&str> = route.path_fields().collect();
        let mut parameters = Vec::new();
        let names: Vec<String> = input.entries("/properties").map(|(name, _)| name.clone()).collect();
        for name in names.iter().filter(|name| route.method == Method::GET || in_path.contains(&name.as_str())) {
            let is_required = input.items("/required").contains(&name.as_str().into());
            let place = if in_path.contains(&name.as_str()) { "path" } else { "query" };
            let schema = input.remove(&format!("/properties/{name}"));
            parameters.push(json!({"name": name, "in": place, "required": is_required, "schema": schema}));
            if let Some(Value::Array(required)) = input.get_mut("required") {
                required.retain(|field| field != name);
            }
        }
        let output = self.generator.subschema_for::<O::Output>().into();
        let mut operation = json!({
            "operationId": O::schema_name(),
            "description": input.remove("/description"),
            "x-permission": route.permission,
            "parameters": parameters,
            "responses": self.responses(route.success, "application/json", output),
        });
        if route.method != Method::GET {
            operation["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": input}}});
            if route.is_upload() {
                operation["requestBody"]["content"]["multipart/form-data"] =
                    json!({"schema": input, "encoding": {"config": {"contentType": "application/zip"}}});
            }
        }
        self.paths[route.path][route.method.as_str().to_lowercase()] = operation;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_document_in_schemas_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../schemas/openapi.json");
        let text = serde_json::to_string_pretty(&super::document()).unwrap() + "\n";
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            std::fs::write(path, &text).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == text, "run `UPDATE_SCHEMAS=1 scripts/test schemas`");
    }
}
