//! Collects the records that CUPTI hands over, on whichever thread it chooses.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::CUcontext;

use super::api::{
    Api, CONCURRENT_KERNEL, CUSTOM_TAG, EXTERNAL_CORRELATION, KernelActivity, TaggedCall,
};
use crate::library::{SUCCESS, description};

/// One run of a kernel.
#[derive(Clone, Debug)]
pub struct KernelRecord {
    /// Its symbol.
    pub name: String,
    /// When it began, in nanoseconds of CUPTI's clock.
    pub start: u64,
    /// When it ended.
    pub end: u64,
}

/// A buffer is made of words, since records must be aligned to 8 bytes.
const BUFFER_WORDS: usize = 1 << 17;

#[derive(Default)]
struct Records {
    /// The kernels of all threads, each with the number of the call that launched it.
    kernels: Vec<(u32, KernelRecord)>,
    /// The calls of the thread that traces.
    tagged_calls: BTreeSet<u32>,
}

fn records() -> MutexGuard<'static, Records> {
    static RECORDS: Mutex<Records> =
        Mutex::new(Records { kernels: Vec::new(), tagged_calls: BTreeSet::new() });
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Forgets all records, and gives the finished kernels of tagged calls in launch order.
pub(super) fn take_tagged() -> Vec<KernelRecord> {
    let Records { mut kernels, tagged_calls } = mem::take(&mut *records());
    kernels.retain(|(call, kernel)| tagged_calls.contains(call) && kernel.end != 0);
    // One call launches all of a graph's kernels.
    kernels.sort_by_key(|(call, kernel)| (*call, kernel.start));
    kernels.into_iter().map(|(_, kernel)| kernel).collect()
}

/// # Safety
/// The three outputs are live.
pub(super) unsafe extern "C" fn lend_buffer(
    buffer: *mut *mut u8,
    bytes: *mut usize,
    max_records: *mut usize,
) {
    const ALL_THAT_FIT: usize = 0;
    let words = Box::into_raw(vec![0_u64; BUFFER_WORDS].into_boxed_slice());
    // SAFETY: the caller's promise.
    unsafe {
        (*buffer, *bytes, *max_records) =
            (words.cast(), BUFFER_WORDS * size_of::<u64>(), ALL_THAT_FIT);
    }
}

/// # Safety
/// `buffer` came from [`lend_buffer`], is not used again, and starts with `filled` bytes of records.
pub(super) unsafe extern "C" fn collect_buffer(
    _context: CUcontext,
    _stream: u32,
    buffer: *mut u8,
    _bytes: usize,
    filled: usize,
) {
    let Ok(api) = Api::get() else { return };
    let mut record = ptr::null_mut();
    // SAFETY: the caller's promise. Each success leaves `record` at a whole record.
    unsafe {
        while (api.cuptiActivityGetNextRecord)(buffer, filled, &mut record) == SUCCESS {
            records().add(record);
        }
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER_WORDS)));
    }
}

impl Records {
    /// # Safety
    /// `record` points to a record of CUPTI's, all of which start with their kind.
    unsafe fn add(&mut self, record: *const u32) {
        // SAFETY: the kind says which struct it is, and a kernel's name is a C string.
        unsafe {
            match *record {
                CONCURRENT_KERNEL => {
                    let KernelActivity { start, end, call, name, .. } = *record.cast();
                    self.kernels.push((call, KernelRecord { name: description(name), start, end }));
                }
                EXTERNAL_CORRELATION => {
                    if let TaggedCall { tag_kind: CUSTOM_TAG, call, .. } = *record.cast() {
                        self.tagged_calls.insert(call);
                    }
                }
                _ => {}
            }
        }
    }
}
