//! What happens around every request to the API.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::admission::{self, Intake};
use crate::credential;
use crate::error::Error;
use crate::log::Record;

/// Checks the key, gives an error its API's shape, and counts and logs the response.
pub async fn guard(State(app): State<Arc<Intake>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get().map_or("", MatchedPath::as_str);
    let (record, is_anthropic) =
        (Record::new(format!("{} {route}", request.method())), route.starts_with("/v1/messages"));
    request.extensions_mut().insert(record.clone());
    let mut response = match credential::check(request.headers(), &app.options.api_keys) {
        Ok(()) => next.run(request).await,
        Err(refusal) => {
            admission::discard(request.into_body().into_data_stream());
            refusal.into_response()
        }
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        record.line().cause = Some(error.cause());
        if is_anthropic {
            response.headers_mut().remove(CONTENT_LENGTH);
            *response.body_mut() = Body::from(error.anthropic_body().to_string());
        }
    }
    let status = *record.line().status.insert(response.status().as_u16());
    app.metrics.responses.get_or_create(&[("status", status)]).inc();
    response
}
