//! Admits a request, and submits it.

use std::sync::Arc;

use axum::body::Body;
use libmir_runtime::{EngineHandle, Reservation};
use serde_json::Value;

use super::answers::Answers;
use super::body::{BodyReader, Received, discard};
use super::prompts::Prompts;
use crate::budget::{Budget, Share};
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::options::ServerOptions;
use crate::request::{Endpoint, Format, Request, parse_json};
use crate::workers::Pools;

pub struct Intake {
    pub model: Arc<Model>,
    pub engine: EngineHandle,
    pub metrics: Arc<Metrics>,
    pub options: ServerOptions,
    pub pools: Pools,
    pub answer_memory: Budget,
    prompt_memory: Budget,
    bodies: BodyReader,
}

/// A request that has its places in the queue, and on whose prompts no work has been spent.
pub struct Admitted {
    request: Request,
    places: Reservation,
    /// That of the body, until its text and files have been read.
    share: Share,
}

impl Admitted {
    pub fn format(&self) -> Format {
        self.request.format
    }
}

impl Intake {
    pub fn new(
        model: Model,
        engine: EngineHandle,
        metrics: Arc<Metrics>,
        options: ServerOptions,
    ) -> Self {
        Self {
            model: model.into(),
            engine,
            metrics,
            pools: Pools::new(),
            answer_memory: Budget::new("unstreamed answers", options.answer_memory),
            prompt_memory: Budget::new("prompts and images", options.prompt_memory),
            bodies: BodyReader::new(&options),
            options,
        }
    }

    pub async fn admit(
        &self,
        endpoint: Endpoint,
        credential: Value,
        body: Body,
    ) -> Result<Admitted> {
        let refuse = |error| Error::of_engine(endpoint.prompt_field(), error);
        // A client that is slow to send holds no place, but a full queue spares it the sending.
        if let Err(error) = self.engine.reserve(1) {
            discard(body.into_data_stream());
            return Err(refuse(error));
        }
        let Received { bytes, mut share } = self.bodies.read(body).await?;
        let (model, capacity) = (self.model.clone(), self.engine.capacity());
        let caller = (credential, self.options.cache_sharing);
        let parsed = self.pools.bytes.run(bytes.len(), move || {
            let body = parse_json(&bytes, &mut share)?;
            Ok((Request::parse(endpoint, body, caller, &model, capacity)?, share))
        });
        let (request, share) = parsed.await?;
        let places = self.engine.reserve(request.format.answers).map_err(refuse)?;
        Ok(Admitted { request, places, share })
    }

    pub async fn submit(self: Arc<Self>, admitted: Admitted) -> Result<Answers> {
        let Admitted { request, places, share } = admitted;
        let field = request.format.endpoint.prompt_field();
        let mut memory = self.prompt_memory.empty_share();
        let jobs = Prompts::jobs(request, &self.model, &self.pools, &mut memory).await?;
        drop(share);
        let updates = places.submit(jobs).map_err(|error| Error::of_engine(field, error))?;
        Answers::accepted(updates, field, memory, self.metrics.clone()).await
    }
}
