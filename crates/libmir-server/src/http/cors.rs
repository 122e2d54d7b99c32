//! Tells browsers which pages may use the API.

use std::io::{self, ErrorKind};
use std::time::Duration;

use axum::http::{HeaderValue, Uri};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

/// How long a browser need not ask again.
const MAX_AGE: Duration = Duration::from_secs(600);

pub fn layer(origins: &[String]) -> io::Result<CorsLayer> {
    let allowed = match origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(
            origins.iter().map(|text| origin(text)).collect::<io::Result<Vec<_>>>()?,
        ),
    };
    let layer = CorsLayer::new().allow_origin(allowed).expose_headers(Any).max_age(MAX_AGE);
    Ok(layer
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request()))
}

/// As a browser spells it.
fn origin(text: &str) -> io::Result<HeaderValue> {
    let origin = text.trim_end_matches('/').to_ascii_lowercase();
    let is_origin = origin.parse::<Uri>().is_ok_and(|uri| {
        uri.scheme().is_some() && uri.path_and_query().is_none_or(|path| path == "/")
    });
    origin.parse().ok().filter(|_| is_origin).ok_or_else(|| {
        let message = format!("`{text}` is no origin, such as http://localhost:3000, and not *");
        io::Error::new(ErrorKind::InvalidInput, message)
    })
}
