//! Accepts connections, and puts the time limits on them that `axum::serve` lacks.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use super::socket::Socket;

/// The most that a connection buffers in each direction, and so the limit of a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// Returns after `shutdown`, once every connection has finished its request.
pub async fn accept(
    mut listener: TcpListener,
    router: Router,
    client_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(BUFFER_BYTES);
    let (connections, mut shutdown) = (GracefulShutdown::new(), pin!(shutdown));
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut shutdown => break,
        };
        let socket = Socket::new(stream, client_timeout);
        let service = TowerToHyperService::new(router.clone());
        let served =
            connections.watch(http.serve_connection(TokioIo::new(socket.clone()), service));
        tokio::spawn(async move {
            tokio::select! { biased; _ = served => {}, () = socket.closed() => {} }
        });
    }
    drop(listener);
    connections.shutdown().await;
}
