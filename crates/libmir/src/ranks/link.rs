//! Messages over a connection, each behind its length. An empty one only shows that its sender lives.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEARTBEAT: Duration = Duration::from_millis(250);
const LENGTH_BYTES: usize = size_of::<u64>();

/// A message as it is sent.
pub(crate) struct Frame(Vec<u8>);

/// Clones share the connection, whose heart beats as long as any lives.
#[derive(Clone, Debug)]
pub(crate) struct Sender(Arc<Connection>);

#[derive(Debug)]
struct Connection {
    stream: TcpStream,
    writing: Mutex<()>,
    is_broken: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct Receiver(BufReader<TcpStream>);

/// Both ends fail once the other side has been silent for any `timeout`.
pub(crate) fn open(stream: TcpStream, timeout: Option<Duration>) -> io::Result<(Sender, Receiver)> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(timeout)?;
    stream.set_write_timeout(timeout)?;
    let receiver = Receiver(BufReader::new(stream.try_clone()?));
    let sender =
        Sender(Arc::new(Connection { stream, writing: Mutex::new(()), is_broken: false.into() }));
    let (connection, beat) = (Arc::downgrade(&sender.0), Frame(vec![0; LENGTH_BYTES]));
    thread::Builder::new().name("heartbeat".into()).spawn(move || {
        while connection.upgrade().is_some_and(|it| Sender(it).write(&beat).is_ok()) {
            thread::sleep(HEARTBEAT);
        }
    })?;
    Ok((sender, receiver))
}

/// What an error of a connection says of the other side.
pub(crate) fn describe(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("it has been silent for {timeout:?}")
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "it is gone".into()
        }
        _ => error.to_string(),
    }
}

impl Frame {
    pub fn new(message: &impl Serialize) -> Self {
        let mut bytes = postcard::to_extend(message, vec![0; LENGTH_BYTES])
            .expect("every list of a message knows its length");
        let len = (bytes.len() - LENGTH_BYTES) as u64;
        bytes[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
        Self(bytes)
    }
}

impl Sender {
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.write(&Frame::new(message))
    }

    pub fn write(&self, frame: &Frame) -> io::Result<()> {
        let _turn = self.0.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&self.0.stream)
            .write_all(&frame.0)
            .inspect_err(|_| self.0.is_broken.store(true, Ordering::Relaxed))
    }

    /// Whether a write has failed, as a heartbeat soon does once the other side is gone.
    pub fn is_broken(&self) -> bool {
        self.0.is_broken.load(Ordering::Relaxed)
    }

    /// Sends a last message, unless the connection is stalled. Another thread's write gets a heartbeat's time to end.
    pub fn try_send_last(&self, message: &impl Serialize) {
        const MOMENT: Duration = Duration::from_millis(1);
        let (mut stream, started) = (&self.0.stream, Instant::now());
        let _turn = loop {
            match self.0.writing.try_lock() {
                Ok(turn) => break turn,
                Err(_) if started.elapsed() > HEARTBEAT => return,
                Err(_) => thread::sleep(MOMENT),
            }
        };
        if stream.set_write_timeout(Some(MOMENT)).is_ok() {
            let _ = stream.write_all(&Frame::new(message).0);
        }
    }

    /// Ends all reading and writing, on both sides and on any thread.
    pub fn close(&self) {
        let _ = self.0.stream.shutdown(Shutdown::Both);
    }
}

impl Receiver {
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let (mut length, mut bytes) = ([0; LENGTH_BYTES], Vec::new());
        while length == [0; LENGTH_BYTES] {
            self.0.read_exact(&mut length)?;
        }
        let len = u64::from_le_bytes(length);
        if self.0.by_ref().take(len).read_to_end(&mut bytes)? as u64 != len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_last_message_follows_one_that_is_being_written() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (sender, _) =
            open(TcpStream::connect(listener.local_addr().unwrap()).unwrap(), None).unwrap();
        let (_other, mut receiver) = open(listener.accept().unwrap().0, None).unwrap();
        thread::scope(|scope| {
            let _turn = sender.0.writing.lock().unwrap();
            scope.spawn(|| (sender.try_send_last(&7_u32), sender.close()));
            thread::sleep(Duration::from_millis(10));
        });
        assert_eq!(receiver.receive::<u32>().unwrap(), 7);
    }
}
