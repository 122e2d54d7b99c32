use std::ffi::c_char;
use std::ptr;

use cudarc::driver::sys::CUcontext;

use crate::library::{Caller, Code, LibraryName, description, function_table};
use crate::{Error, Result};

const CUPTI: LibraryName = LibraryName { title: "CUPTI", files: &["libcupti.so.13"] };

/// Values of `CUpti_ActivityKind`.
pub(super) const DRIVER_CALL: u32 = 4;
pub(super) const CONCURRENT_KERNEL: u32 = 10;
pub(super) const EXTERNAL_CORRELATION: u32 = 39;
/// The first `CUpti_ExternalCorrelationKind` that is left to applications.
pub(super) const CUSTOM_TAG: u32 = 3;
/// Also hands over buffers that hold unfinished records.
pub(super) const FORCED_FLUSH: u32 = 1;

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(CUcontext, u32, *mut u8, usize, usize);

function_table!(struct Api in CUPTI {
    fn cuptiGetVersion(*mut u32) -> Code;
    fn cuptiGetResultString(Code, *mut *const c_char) -> Code;
    fn cuptiActivityRegisterCallbacks(Request, Complete) -> Code;
    fn cuptiActivityEnable(u32) -> Code;
    fn cuptiActivityDisable(u32) -> Code;
    fn cuptiActivityFlushAll(u32) -> Code;
    fn cuptiActivityGetNextRecord(*mut u8, usize, *mut *mut u32) -> Code;
    fn cuptiActivityPushExternalCorrelationId(u32, u64) -> Code;
    fn cuptiActivityPopExternalCorrelationId(u32, *mut u64) -> Code;
});

impl Caller for Api {
    type Table = Self;

    fn enter(&self) -> Result<&Self> {
        Ok(self)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        let mut text = ptr::null();
        // SAFETY: it stores a static string, or null for a code that it does not know.
        let description = unsafe {
            (self.cuptiGetResultString)(code, &mut text);
            description(text)
        };
        Error::Call { function, code, description }
    }
}

/// The start of `CUpti_ActivityKernel10`. Later releases only add fields to its end.
#[repr(C)]
pub(super) struct KernelActivity {
    _kind_and_cache: [u32; 4],
    pub(super) start: u64,
    pub(super) end: u64,
    _completed: u64,
    _place_and_shape: [u32; 13],
    pub(super) call: u32,
    _grid_id: i64,
    pub(super) name: *const c_char,
}

/// The start of `CUpti_ActivityExternalCorrelation`: a driver call that a thread made under a tag.
#[repr(C)]
pub(super) struct TaggedCall {
    _kind: u32,
    pub(super) tag_kind: u32,
    _tag: u64,
    pub(super) call: u32,
}
