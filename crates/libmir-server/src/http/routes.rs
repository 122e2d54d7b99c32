//! What each path does.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{self, Path, State, rejection::PathRejection};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use libmir_runtime::EngineHandle;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::admission::{self, Intake};
use crate::error::{Error, Result};
use crate::metrics::{self, Metrics};
use crate::model::Model;
use crate::options::ServerOptions;
use crate::request::Endpoint;
use crate::{credential, response};

type App = State<Arc<Intake>>;

pub fn router(
    model: Model,
    engine: EngineHandle,
    metrics: Arc<Metrics>,
    options: ServerOptions,
) -> Router {
    let shared = Arc::new(Intake::new(model, engine, metrics, options));
    let answer = |endpoint| post(move |app, headers, body| answer(app, endpoint, headers, body));
    Router::new()
        .route("/v1/chat/completions", answer(Endpoint::Chat))
        .route("/v1/completions", answer(Endpoint::Text))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route_layer(middleware::from_fn_with_state(shared.clone(), guard))
        .route("/health", get(health))
        .route("/metrics", get(show_metrics))
        .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
        .method_not_allowed_fallback(|method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri)
        })
        .with_state(shared)
}

/// Checks the key, and counts the response.
async fn guard(State(app): App, request: extract::Request, next: Next) -> Response {
    let response = match credential::check(request.headers(), &app.options.api_keys) {
        Ok(()) => next.run(request).await,
        Err(refusal) => {
            admission::discard(request.into_body().into_data_stream());
            refusal.into_response()
        }
    };
    app.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

async fn answer(
    State(app): App,
    endpoint: Endpoint,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let admitted = app.admit(endpoint, credential::of(&headers), body).await?;
    response::respond(&app, admitted.format(), app.clone().submit(admitted)).await
}

async fn list_models(State(app): App) -> Json<Value> {
    Json(json!({"object": "list", "data": [app.model.card()]}))
}

async fn show_model(
    State(app): App,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    app.model.check_name(&name.map_err(Error::bad_request)?)?;
    Ok(Json(app.model.card()))
}

async fn health(State(app): App) -> Result<Json<Value>> {
    app.engine.check_health().map_err(Error::unavailable)?;
    Ok(Json(json!({"status": "ok"})))
}

async fn show_metrics(State(app): App) -> Result<Response> {
    let render = move || app.metrics.render(app.engine.statistics());
    let text = spawn_blocking(render).await.map_err(Error::internal)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text.map_err(Error::internal)?).into_response())
}

async fn no_route(status: StatusCode, method: Method, uri: Uri) -> Error {
    Error::new(status, format_args!("there is no {method} {}", uri.path()))
}
