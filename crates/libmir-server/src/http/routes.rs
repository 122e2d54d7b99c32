//! What each path does.

use std::mem;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::available_parallelism;

use axum::body::Body;
use axum::extract::{self, Path, State, rejection::PathRejection};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::task::spawn_blocking;

use super::body::{self, BodyReader, Received};
use super::workers::Workers;
use crate::engine::{Job, Queue};
use crate::error::{Error, Result};
use crate::metrics::{self, Metrics};
use crate::model::Model;
use crate::request::{self, Endpoint, Format, Request};
use crate::{ServerOptions, response};

/// So that a few long prompts do not hold up the short ones, even on a small machine.
const MIN_PARSERS: usize = 4;

/// Each may hold a whole decoded picture.
const MAX_IMAGE_READERS: usize = 8;

struct Shared {
    model: Arc<Model>,
    queue: Queue,
    metrics: Arc<Metrics>,
    bodies: BodyReader,
    parsers: Workers,
    /// Apart from the parsers, so that no text waits for a large picture.
    image_readers: Workers,
    api_key: Option<String>,
}

type App = State<Arc<Shared>>;

pub fn router(model: Model, queue: Queue, metrics: Arc<Metrics>, options: ServerOptions) -> Router {
    let cores = available_parallelism().map_or(1, NonZeroUsize::get);
    let shared = Arc::new(Shared {
        model: model.into(),
        queue,
        metrics,
        bodies: BodyReader::new(&options),
        parsers: Workers::new(cores.max(MIN_PARSERS)),
        image_readers: Workers::new(cores.div_ceil(2).min(MAX_IMAGE_READERS)),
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
async fn guard(State(app): App, request: extract::Request, next: Next) -> Response {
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
    let (jobs, format) = prepare(&app, endpoint, body).await?;
    let updates = app.queue.submit(jobs, endpoint.prompt_field()).await?;
    response::respond(app.model.clone(), format, updates).await
}

/// The body keeps its share of the budget until its images have been read.
async fn prepare(app: &Shared, endpoint: Endpoint, body: Received) -> Result<(Vec<Job>, Format)> {
    let (model, capacity) = (app.model.clone(), app.queue.capacity());
    let parse = move || Ok((Request::parse(endpoint, &body.bytes, &model, capacity)?, body));
    let (mut request, _body) = app.parsers.run(parse).await?;
    let mut images = Vec::new();
    for url in mem::take(&mut request.image_urls) {
        images.push(app.image_readers.run(move || url.read()).await?);
        request::check_images(&images, &app.model)?;
    }
    let (model, format) = (app.model.clone(), request.format);
    Ok((app.parsers.run(move || request.into_jobs(&images, &model)).await?, format))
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
