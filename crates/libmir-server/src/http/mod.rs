//! Connections, routes and bodies.

mod body;
mod connections;
mod routes;

pub use connections::accept;
pub use routes::router;
