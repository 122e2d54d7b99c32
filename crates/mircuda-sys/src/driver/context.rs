use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{fmt, ptr};

use cudarc::driver::sys::{CUctx_st, CUdevice};

use super::api::{Api, is_sticky};
use super::device::{device, initialized};
use crate::library::{Caller, Code, Handle, call};
use crate::{Error, Result};

/// A GPU's primary context, the one that other CUDA libraries in the process use too.
///
/// It stays for the life of the process, so no handle can outlive it. Every call makes it current
/// on the calling thread, and after a sticky error returns that error instead.
pub struct Context {
    api: &'static Api,
    raw: Handle<CUctx_st>,
    pub(crate) device: CUdevice,
    poison: OnceLock<Error>,
}

impl Context {
    /// The context of GPU `ordinal`, which the first call creates.
    pub fn primary(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let api = initialized()?;
        let device = device(api, ordinal)?;
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a live pointer.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        let context = Self { api, raw: Handle(raw), device, poison: OnceLock::new() };
        Ok(contexts.entry(ordinal).or_insert(Box::leak(Box::new(context))))
    }

    /// The bytes of device memory that no process holds.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are live integers.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }
}

impl Caller for Context {
    type Table = Api;

    fn enter(&self) -> Result<&Api> {
        if let Some(error) = self.poison.get() {
            return Err(error.clone());
        }
        // Other code on this thread may have switched contexts, so the driver is asked each time.
        let mut current = ptr::null_mut();
        // SAFETY: the output is a live pointer, and the context is never released.
        unsafe {
            call!(self.api, cuCtxGetCurrent(&mut current))?;
            if current != self.raw.0 {
                call!(self.api, cuCtxSetCurrent(self.raw.0))?;
            }
        }
        Ok(self.api)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        if !is_sticky(code) {
            return self.api.failure(function, code);
        }
        let poisoned = || Error::Poisoned { code, description: self.api.describe(code) };
        self.poison.get_or_init(poisoned).clone()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").field("device", &self.device).finish_non_exhaustive()
    }
}
