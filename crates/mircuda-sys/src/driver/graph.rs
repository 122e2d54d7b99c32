use std::ptr;

use cudarc::driver::sys::{CUgraphExec_st, CUstreamCaptureMode};

use super::{Context, Stream};
use crate::Result;
use crate::library::{Handle, call};

/// Captured work, ready to launch.
#[derive(Debug)]
pub struct Graph {
    context: &'static Context,
    raw: Handle<CUgraphExec_st>,
}

impl Graph {
    /// Enqueues the work.
    ///
    /// # Safety
    /// Whatever the captured calls required holds again for this launch.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context, cuGraphLaunch(self.raw.0, stream.raw.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the driver lets a running launch finish.
        let _ = unsafe { call!(self.context, cuGraphExecDestroy(self.raw.0)) };
    }
}

impl Stream {
    /// Starts recording this stream's work instead of running it.
    ///
    /// The mode is relaxed: neither another thread's calls nor a handle dropped on this one
    /// invalidate the capture.
    pub fn begin_capture(&self) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { call!(self.context, cuStreamBeginCapture_v2(self.raw.0, mode)) }
    }

    /// Stops recording. The stream is usable again even if this fails.
    pub fn end_capture(&self) -> Result<Graph> {
        let context = self.context;
        let (mut template, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the outputs are live, and an instantiated graph does not need its template.
        unsafe {
            call!(context, cuStreamEndCapture(self.raw.0, &mut template))?;
            let graph = call!(context, cuGraphInstantiateWithFlags(&mut raw, template, 0))
                .map(|()| Graph { context, raw: Handle(raw) });
            call!(context, cuGraphDestroy(template)).and(graph)
        }
    }
}
