//! Protects every console request: forms from other sites are refused, and pages may run no foreign code.

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use http::{HeaderMap, HeaderValue, Method};

use super::templates;
use crate::api::Refusal;
use towpath_core::problem::Problem;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// `Sec-Fetch-Site` is preferred, since a proxy may rewrite `Host`. Browsers send it only to HTTPS and to loopback.
fn is_foreign(headers: &HeaderMap) -> bool {
    if let Some(site) = header(headers, "sec-fetch-site") {
        return !matches!(site, "same-origin" | "none");
    }
    let own = header(headers, "x-forwarded-host").or(header(headers, "host"));
    header(headers, "origin").is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != own)
}

pub fn forgery() -> Refusal {
    let problem = Problem::new("this form is from another site or an earlier session, so nothing was done");
    Refusal::new(403, problem.hint("open the console, and try again there"))
}

pub async fn protect(request: Request, next: Next) -> Response {
    let is_forged = request.method() == Method::POST && is_foreign(request.headers());
    let mut response = if is_forged { templates::refuse(forgery()).await } else { next.run(request).await };
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// Returns `path` if it is a page of this console. Browsers read `//host` and `/\host` as another site.
pub fn local(path: Option<&str>) -> Option<&str> {
    let path = path?;
    let is_page = path == "/" || path.starts_with("/p/");
    let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_page && is_plain && !path.contains("/.") { Some(path) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_of_the_console_is_a_place_to_return_to() {
        assert_eq!(local(Some("/p/shop?search=a%20b")), Some("/p/shop?search=a%20b"));
        for elsewhere in ["//example.com", "/\\example.com", "https://example.com", "/p/..//example.com", "/p/\n", ""] {
            assert_eq!(local(Some(elsewhere)), None, "{elsewhere}");
        }
    }
}
