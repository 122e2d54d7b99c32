//! Connections and routes.

mod connections;
mod routes;
mod socket;

pub use connections::accept;
pub use routes::router;
