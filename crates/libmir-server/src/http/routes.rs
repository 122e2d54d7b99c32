//! What each path does.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::available_parallelism;

use axum::body::Body;
use axum::extract::{Path, Request, State, rejection::PathRejection};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::body::{self, BodyReader};
use crate::engine::Queue;
use crate::error::{Error, Result};
use crate::metrics::{self, Metrics};
use crate::model::Model;
use crate::request::{self, Endpoint};
use crate::{ServerOptions, response};

/// So that a few long prompts do not hold up the short ones, even on a small machine.
const MIN_PARSERS: usize = 4;

struct Shared {
    model: Arc<Model>,
    queue: Queue,
    metrics: Arc<Metrics>,
    bodies: BodyReader,
    /// Bounds the threads and the memory that parse and tokenize.
    parsers: Arc<Semaphore>,
    api_key: Option<String>,
}

type App = State<Arc<Shared>>;

pub fn router(model: Model, queue: Queue, metrics: Arc<Metrics>, options: ServerOptions) -> Router {
    let parsers = available_parallelism().map_or(1, NonZeroUsize::get).max(MIN_PARSERS);
    let shared = Arc::new(Shared {
        model: model.into(),
        queue,
        metrics,
        bodies: BodyReader::new(&options),
        parsers: Semaphore::new(parsers).into(),
        api_key: options.api_key,
    });
    Router::new()
        .route("/v1/chat/completions", post(|app, body| answer(app, Endpoint::Chat, body)))
        .route("/v1/completions", post(|app, body| answer(app, Endpoint::Text, body)))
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
async fn guard(State(app): App, request: Request, next: Next) -> Response {
    let response = if app.api_key.as_ref().is_none_or(|key| bears(request.headers(), key)) {
        next.run(request).await
    } else {
        body::discard(request.into_body().into_data_stream());
        let message = "the API key is wrong or missing: send `Authorization: Bearer KEY`";
        Error::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
    };
    app.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

/// The time that it takes tells nothing of the key but its length.
fn bears(headers: &HeaderMap, key: &str) -> bool {
    const SCHEME: &[u8] = b"Bearer ";
    let header = headers.get(AUTHORIZATION).map(|value| value.as_bytes());
    header.and_then(|header| header.split_at_checked(SCHEME.len())).is_some_and(
        |(scheme, given)| {
            scheme.eq_ignore_ascii_case(SCHEME) && bool::from(given.ct_eq(key.as_bytes()))
        },
    )
}

async fn answer(State(app): App, endpoint: Endpoint, body: Body) -> Result<Response> {
    let body = app.bodies.read(body).await?;
    app.queue.check_room()?;
    let turn = app.parsers.clone().acquire_owned().await.map_err(Error::internal)?;
    let (model, capacity) = (app.model.clone(), app.queue.capacity());
    let parsing = spawn_blocking(move || {
        let (_turn, body) = (turn, body);
        request::parse(endpoint, &body.bytes, &model, capacity)
    });
    let (jobs, format) = parsing.await.map_err(Error::internal)??;
    let updates = app.queue.submit(jobs, endpoint.prompt_field()).await?;
    response::respond(app.model.clone(), format, updates).await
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
    app.queue.check_health().map(|()| Json(json!({"status": "ok"})))
}

async fn show_metrics(State(app): App) -> Result<Response> {
    let text = spawn_blocking(move || app.metrics.render()).await.map_err(Error::internal)?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text.map_err(Error::internal)?).into_response())
}

async fn no_route(status: StatusCode, method: Method, uri: Uri) -> Error {
    Error::new(status, format_args!("there is no {method} {}", uri.path()))
}
