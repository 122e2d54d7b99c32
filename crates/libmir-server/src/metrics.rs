//! The figures of `/metrics`.

use std::{fmt, fs};

use libmir_runtime::{Statistics, StepReport};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub type DeviceMemory = Box<dyn Fn() -> Option<usize> + Send + Sync>;

pub struct Metrics {
    pub responses: Family<[(&'static str, u16); 1], Counter>,
    generated_tokens: Counter,
    cancelled: Counter,
    pub first_token_seconds: Histogram,
    step_seconds: Histogram,
    page_count: usize,
    device_memory: Option<DeviceMemory>,
}

impl Metrics {
    pub fn new(page_count: usize, device_memory: Option<DeviceMemory>) -> Self {
        Self {
            responses: Family::default(),
            generated_tokens: Counter::default(),
            cancelled: Counter::default(),
            first_token_seconds: Histogram::new(exponential_buckets(0.004, 2.0, 15)),
            step_seconds: Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
            page_count,
            device_memory,
        }
    }

    pub fn count_step(&self, step: StepReport) {
        self.step_seconds.observe(step.duration.as_secs_f64());
        self.generated_tokens.inc_by(step.tokens as u64);
        self.cancelled.inc_by(step.cancelled as u64);
    }

    /// Reads a file and asks the device, so it may block.
    pub fn render(&self, engine: Statistics) -> Result<String, fmt::Error> {
        let mut registry = Registry::default();
        let ours = registry.sub_registry_with_prefix("mir");
        self.register_engine(engine, ours);
        ours.register("responses", "Responses under /v1", self.responses.clone());
        ours.register("generated_tokens", "Tokens generated", self.generated_tokens.clone());
        ours.register("cancelled", "Answers that lost their client", self.cancelled.clone());
        let help = "From queueing a request to its first token";
        ours.register("first_token_seconds", help, self.first_token_seconds.clone());
        ours.register("step_seconds", "Steps of the engine", self.step_seconds.clone());
        if let Some(bytes) = self.device_memory.as_ref().and_then(|read| read()) {
            ours.register("device_memory_bytes", "Device memory in use", gauge(bytes));
        }
        if let Some(bytes) = resident_bytes() {
            registry.register("process_resident_memory_bytes", "Host memory in use", gauge(bytes));
        }
        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }

    fn register_engine(&self, now: Statistics, registry: &mut Registry) {
        for (name, help, value) in [
            ("running", "Answers that hold KV pages", now.running),
            ("waiting", "Answers that wait for their turn", now.waiting),
            ("kv_pages", "Pages in the KV pool", self.page_count),
            ("kv_free_pages", "Pages that no answer holds", now.free_pages),
            ("kv_cached_pages", "Free pages that hold a cached prefix", now.cached_pages),
        ] {
            registry.register(name, help, gauge(value));
        }
        for (name, help, value) in [
            ("prompt_tokens", "Prompt tokens of the answers that started", now.prompt_tokens),
            ("cached_tokens", "Prompt tokens that were not computed again", now.cached_tokens),
            ("preemptions", "Times that an answer gave up its pages", now.preemptions),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        registry.register("drafts", "Drafts that were verified", by_position(&now.drafts));
        registry.register(
            "accepted_drafts",
            "Drafts that were accepted",
            by_position(&now.accepted_drafts),
        );
    }
}

fn by_position(counts: &[u64]) -> Family<[(&'static str, u16); 1], Counter> {
    let family = Family::<_, Counter>::default();
    for (position, &count) in (0..).zip(counts) {
        family.get_or_create(&[("position", position)]).inc_by(count);
    }
    family
}

fn gauge(value: usize) -> ConstGauge {
    ConstGauge::new(value as i64)
}

fn resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    Some(size.trim().parse::<usize>().ok()? << 10)
}
