//! Serves the console's style sheet, script and icon, which are compiled into the binary.

use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use http::StatusCode;

use towpath_core::digest::Hasher;

const ASSETS: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// Returns a hash of the assets. It is part of their URLs, so that browsers may cache them for ever.
pub fn revision() -> String {
    let mut hasher = Hasher::default();
    for (_, _, text) in ASSETS {
        hasher.part(text);
    }
    hasher.finish().short(10)
}

pub async fn serve(Path(name): Path<String>) -> Response {
    match ASSETS.iter().find(|(known, ..)| *known == name) {
        Some((_, kind, text)) => {
            ([("content-type", *kind), ("cache-control", "max-age=31536000, immutable")], *text).into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
