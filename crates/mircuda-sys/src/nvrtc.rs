//! NVRTC, the optional run-time compiler. The first call of this module loads it.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;

use crate::library::{Caller, Code, LibraryName, call, description, function_table};
use crate::{Error, Result, Version};

const NVRTC: LibraryName =
    LibraryName { title: "NVRTC", files: &["libnvrtc.so.13", "libnvrtc.so.12"] };

function_table!(struct Api in NVRTC {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> Code;
    fn nvrtcGetErrorString(Code) -> *const c_char;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char,
    ) -> Code;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> Code;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> Code;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> Code;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> Code;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> Code;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> Code;
});

impl Caller for Api {
    type Table = Self;

    fn enter(&self) -> Result<&Self> {
        Ok(self)
    }

    fn failure(&self, function: &'static str, code: Code) -> Error {
        // SAFETY: it returns a static string for any code.
        let description = unsafe { description((self.nvrtcGetErrorString)(code)) };
        Error::Call { function, code, description }
    }
}

/// The installed release.
pub fn version() -> Result<Version> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the outputs are live integers.
    unsafe { call!(Api::get()?, nvrtcVersion(&mut major, &mut minor)) }?;
    Ok(Version::new(major as u32, minor as u32))
}

/// Compiles CUDA C++ to a cubin, for the real architecture that `options` name. An error carries
/// the compiler's log, which calls the source `name`.
pub fn compile(name: &CStr, source: &CStr, options: &[CString]) -> Result<Vec<u8>> {
    let program = Program::new(name, source)?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let count = options.len() as c_int;
    // SAFETY: the program is live, and `options` holds `count` C strings.
    match unsafe { call!(program.api, nvrtcCompileProgram(program.raw, count, options.as_ptr())) } {
        Ok(()) => program.cubin(),
        Err(error) => Err(error.with_log(&program.log()?)),
    }
}

struct Program {
    api: &'static Api,
    raw: nvrtcProgram,
}

impl Program {
    fn new(name: &CStr, source: &CStr) -> Result<Self> {
        let api = Api::get()?;
        let (mut raw, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the output is live, and there are no headers.
        unsafe {
            call!(api, nvrtcCreateProgram(&mut raw, source.as_ptr(), name.as_ptr(), 0, none, none))
        }?;
        Ok(Self { api, raw })
    }

    fn log(&self) -> Result<Vec<u8>> {
        // SAFETY: the second function writes as many bytes as the first one says.
        unsafe { self.output(self.api.nvrtcGetProgramLogSize, self.api.nvrtcGetProgramLog) }
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        // SAFETY: the second function writes as many bytes as the first one says.
        unsafe { self.output(self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN) }
    }

    /// # Safety
    /// `read` writes at most the number of bytes that `measure` gives.
    unsafe fn output(
        &self,
        measure: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Code,
        read: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> Code,
    ) -> Result<Vec<u8>> {
        let check = |code| self.api.check("reading NVRTC's output", code);
        let mut size = 0;
        // SAFETY: the output and the program are live.
        check(unsafe { measure(self.raw, &mut size) })?;
        let mut bytes = vec![0_u8; size];
        // SAFETY: the caller's promise.
        check(unsafe { read(self.raw, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the program's last use.
        let _ = unsafe { call!(self.api, nvrtcDestroyProgram(&mut self.raw)) };
    }
}
