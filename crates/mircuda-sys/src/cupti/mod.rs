//! CUPTI, the optional library that times kernels. The first call of this module loads it.

mod api;
mod records;

use std::sync::{Mutex, MutexGuard, PoisonError};

use self::api::{
    Api, CONCURRENT_KERNEL, CUSTOM_TAG, DRIVER_CALL, EXTERNAL_CORRELATION, FORCED_FLUSH,
};
pub use self::records::KernelRecord;
use self::records::{collect_buffer, lend_buffer};
use crate::library::call;
use crate::{Result, Version};

/// CUPTI reports the kernels of all threads. The last two kinds tell which thread launched each.
const ACTIVITIES: [u32; 3] = [CONCURRENT_KERNEL, DRIVER_CALL, EXTERNAL_CORRELATION];

/// The installed release.
pub fn version() -> Result<Version> {
    let mut number = 0;
    // SAFETY: the output is a live integer.
    unsafe { call!(Api::get()?, cuptiGetVersion(&mut number)) }?;
    Ok(Version::of_library(number as usize))
}

/// Records the kernels that this thread launches, until it is finished or dropped.
pub struct Trace {
    api: &'static Api,
    /// CUPTI's state belongs to the process. The guard also keeps a trace on its thread.
    _turn: MutexGuard<'static, ()>,
}

impl Trace {
    /// Starts once no other trace runs, so a thread must not start a second one.
    pub fn begin() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let api = Api::get()?;
        let trace = Self { api, _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) };
        // SAFETY: CUPTI calls the two functions as they require. The rest take only numbers.
        unsafe {
            call!(api, cuptiActivityRegisterCallbacks(lend_buffer, collect_buffer))?;
            for kind in ACTIVITIES {
                call!(api, cuptiActivityEnable(kind))?;
            }
            call!(api, cuptiActivityPushExternalCorrelationId(CUSTOM_TAG, 1))?;
        }
        Ok(trace)
    }

    /// The kernels that have ended, in launch order.
    pub fn finish(self) -> Result<Vec<KernelRecord>> {
        self.flush()
    }

    fn flush(&self) -> Result<Vec<KernelRecord>> {
        // SAFETY: it takes only a number.
        unsafe { call!(self.api, cuptiActivityFlushAll(FORCED_FLUSH)) }?;
        Ok(records::take_tagged())
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        // SAFETY: the output is live. CUPTI refuses to undo what a failed `begin` left undone.
        unsafe {
            let _ = call!(self.api, cuptiActivityPopExternalCorrelationId(CUSTOM_TAG, &mut 0));
            for kind in ACTIVITIES {
                let _ = call!(self.api, cuptiActivityDisable(kind));
            }
        }
        // What is left must not appear in the next trace.
        let _ = self.flush();
    }
}
