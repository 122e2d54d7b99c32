//! Connections, routes and bodies.

mod body;
mod connections;
mod routes;
mod workers;

pub use connections::accept;
pub use routes::router;
