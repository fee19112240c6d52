//! The style sheet, the script and the icon, from inside the binary.

use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use http::StatusCode;

use towpath_core::digest::Hasher;

const ASSETS: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// It is part of their addresses, so that browsers may keep them for good.
pub fn revision() -> String {
    ASSETS.iter().fold(&mut Hasher::default(), |hasher, (_, _, text)| hasher.part(text)).finish().short(10)
}

pub async fn serve(Path(name): Path<String>) -> Response {
    match ASSETS.iter().find(|(known, ..)| *known == name) {
        Some((_, kind, text)) => {
            ([("content-type", *kind), ("cache-control", "max-age=31536000, immutable")], *text).into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
