//! Reads an operation out of a request's path, and its query or its body.

use std::time::Duration;

use axum::RequestExt;
use axum::body::Bytes;
use axum::extract::{FromRequest, Multipart, RawPathParams, Request};
use axum::http::{HeaderMap, Method, StatusCode};
use base64::Engine;
use serde_json::{Map, Value};

use crate::api::{Answer, Operation, Refusal};
use towpath_core::problem::Problem;

const BODY_DEADLINE: Duration = Duration::from_secs(120);

fn malformed(cause: impl std::fmt::Display) -> Refusal {
    // The parser quotes what it did not expect, which may be a value that is secret.
    let cause = cause.to_string();
    let cause = match cause.split_once("string \"").zip(cause.rsplit_once("\", expected")) {
        Some(((before, _), (_, after))) => format!("{before}text, expected{after}"),
        None => cause,
    };
    Refusal::new(
        400,
        Problem::new(format!("the request is malformed: {cause:.300}")).hint("compare it with /api/v1/openapi.json"),
    )
}

pub fn too_large(limit: usize) -> Refusal {
    Refusal::new(413, Problem::new(format!("the body is over the limit of {} MiB", limit >> 20)).hint("send less"))
}

pub fn too_slow() -> Refusal {
    Refusal::new(408, Problem::new("the body came too slowly").hint("send it again"))
}

/// Spares reading a body that says it is too large.
pub fn check_length(headers: &HeaderMap, limit: usize) -> Answer<()> {
    let length = headers.get("content-length").and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if length.is_some_and(|length| length > limit as u64) { Err(too_large(limit)) } else { Ok(()) }
}

pub async fn read<O: Operation>(mut request: Request) -> Answer<O> {
    let route = O::route();
    let path = request.extract_parts::<RawPathParams>().await.map_err(malformed)?;
    let in_path = path.iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    if route.method == Method::GET {
        let mut pairs: Vec<(String, String)> =
            serde_urlencoded::from_str(request.uri().query().unwrap_or("")).map_err(malformed)?;
        pairs.extend(in_path);
        return serde_urlencoded::from_str(&serde_urlencoded::to_string(pairs).map_err(malformed)?).map_err(malformed);
    }
    check_length(request.headers(), route.largest_body)?;
    let mut fields =
        tokio::time::timeout(BODY_DEADLINE, body(request, route.largest_body)).await.map_err(|_| too_slow())??;
    fields.extend(in_path.map(|(name, value)| (name, value.into())));
    serde_json::from_value(fields.into()).map_err(malformed)
}

async fn body(request: Request, limit: usize) -> Answer<Map<String, Value>> {
    let refusal = |status: StatusCode, cause: String| {
        if status == StatusCode::PAYLOAD_TOO_LARGE { too_large(limit) } else { malformed(cause) }
    };
    if !request.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/")) {
        let bytes =
            Bytes::from_request(request, &()).await.map_err(|error| refusal(error.status(), error.body_text()))?;
        // For some operations no fields means everything, which a forgotten body must not ask for.
        if bytes.is_empty() {
            return Err(malformed("it has no body, and an operation with no fields takes `{}`"));
        }
        return serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|error| malformed(format!("its body is no JSON object with the operation's fields: {error}")));
    }
    let (mut form, mut fields) = (Multipart::from_request(request, &()).await.map_err(malformed)?, Map::new());
    while let Some(field) = form.next_field().await.map_err(|error| refusal(error.status(), error.body_text()))? {
        let (name, is_file) = (field.name().unwrap_or("").to_owned(), field.file_name().is_some());
        let bytes = field.bytes().await.map_err(|error| refusal(error.status(), error.body_text()))?;
        let text = if is_file {
            base64::engine::general_purpose::STANDARD.encode(bytes)
        } else {
            String::from_utf8_lossy(&bytes).into_owned()
        };
        // A form has only text, so the fields of an upload that are not text are known by name.
        match name.as_str() {
            "images" | "set" => fields
                .entry(name)
                .or_insert(Value::Array(Vec::new()))
                .as_array_mut()
                .into_iter()
                .for_each(|list| list.push(text.clone().into())),
            "noDeliver" => _ = fields.insert(name, text.parse::<bool>().map_err(malformed)?.into()),
            _ => _ = fields.insert(name, text.into()),
        }
    }
    Ok(fields)
}
