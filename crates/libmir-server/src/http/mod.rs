//! Connections and routes.

mod connections;
mod cors;
mod guard;
mod routes;
mod socket;

pub use connections::accept;
pub use routes::router;
