//! Calls into a request's own code, whose failure must end that request alone.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{CallbackError, Error, Result};

/// Turns an error or a panic of the callback `name` into the request's error.
pub(super) fn guard<T>(
    name: &'static str,
    call: impl FnOnce() -> Result<T, CallbackError>,
) -> Result<T> {
    contain(name, call)?.map_err(|error| Error::Callback { name, message: error.to_string() })
}

/// Turns a panic of the callback `name` into the request's error. The request then ends, so nothing
/// relies on what the panic left behind.
pub(super) fn contain<T>(name: &'static str, call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::Callback { name, message: format!("it panicked: {text}") }
    })
}
