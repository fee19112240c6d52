//! Reads an operation out of a request's path, and its query or its body.

use std::time::Duration;

use axum::RequestExt;
use axum::body::Bytes;
use axum::extract::multipart::MultipartError;
use axum::extract::{FromRequest, Multipart, RawPathParams, Request};
use axum::http::{HeaderMap, Method, StatusCode};
use base64::Engine;
use serde_json::{Map, Value};

use crate::api::{Answer, Operation, Refusal};
use towpath_core::problem::Problem;

const BODY_TIMEOUT: Duration = Duration::from_secs(120);

fn malformed(cause: impl std::fmt::Display) -> Refusal {
    // The parser quotes what it did not expect, which may be a value that is secret.
    let cause = cause.to_string();
    let cause = if let Some((before, _)) = cause.split_once("string \"")
        && let Some((_, after)) = cause.rsplit_once("\", expected")
    {
        format!("{before}text, expected{after}")
    } else {
        cause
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

/// Refuses a request whose `Content-Length` is over the limit, so that its body need not be read.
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
    check_length(request.headers(), route.max_body_bytes)?;
    let mut fields =
        tokio::time::timeout(BODY_TIMEOUT, body(request, route.max_body_bytes)).await.map_err(|_| too_slow())??;
    fields.extend(in_path.map(|(name, value)| (name, value.into())));
    serde_json::from_value(fields.into()).map_err(malformed)
}

fn unreadable_body(status: StatusCode, cause: String, limit: usize) -> Refusal {
    if status == StatusCode::PAYLOAD_TOO_LARGE { too_large(limit) } else { malformed(cause) }
}

async fn body(request: Request, limit: usize) -> Answer<Map<String, Value>> {
    let is_form = request.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/"));
    if is_form { form_body(request, limit).await } else { json_body(request, limit).await }
}

async fn json_body(request: Request, limit: usize) -> Answer<Map<String, Value>> {
    let bytes = Bytes::from_request(request, &()).await;
    let bytes = bytes.map_err(|error| unreadable_body(error.status(), error.body_text(), limit))?;
    // For some operations, giving no fields means "everything". A forgotten body must not request that.
    if bytes.is_empty() {
        return Err(malformed("it has no body, and an operation with no fields takes `{}`"));
    }
    let without_byte_order_mark = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(without_byte_order_mark)
        .map_err(|error| malformed(format!("its body is no JSON object with the operation's fields: {error}")))
}

async fn form_body(request: Request, limit: usize) -> Answer<Map<String, Value>> {
    let refusal = |error: MultipartError| unreadable_body(error.status(), error.body_text(), limit);
    let mut form = Multipart::from_request(request, &()).await.map_err(malformed)?;
    let mut fields = Map::new();
    while let Some(field) = form.next_field().await.map_err(refusal)? {
        let name = field.name().unwrap_or("").to_owned();
        let is_file = field.file_name().is_some();
        let bytes = field.bytes().await.map_err(refusal)?;
        let text = if is_file {
            base64::engine::general_purpose::STANDARD.encode(bytes)
        } else {
            String::from_utf8_lossy(&bytes).into_owned()
        };
        // A form holds only text, so the lists and booleans of an upload are recognized by their names.
        match name.as_str() {
            "images" | "set" => {
                if let Value::Array(list) = fields.entry(name).or_insert(Value::Array(Vec::new())) {
                    list.push(text.into());
                }
            }
            "noDeliver" => {
                fields.insert(name, text.parse::<bool>().map_err(malformed)?.into());
            }
            _ => {
                fields.insert(name, text.into());
            }
        }
    }
    Ok(fields)
}
