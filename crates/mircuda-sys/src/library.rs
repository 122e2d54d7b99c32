//! Opens shared libraries and resolves tables of their functions.

use std::error::Error as _;
use std::ffi::{CStr, c_char};

use crate::{Error, Result};

/// A return code of any of the libraries.
pub(crate) type Code = u32;
pub(crate) const SUCCESS: Code = 0;

/// A library, and the file names that it is installed under, best first.
///
/// The names carry a version: the plain `.so` comes only with development packages, and for the
/// driver it is often a stub.
pub(crate) struct LibraryName {
    pub(crate) title: &'static str,
    pub(crate) files: &'static [&'static str],
}

impl LibraryName {
    pub(crate) fn open(&self) -> Result<libloading::Library> {
        let mut reasons = Vec::new();
        for &file in self.files {
            // SAFETY: the initializers of NVIDIA's libraries have no preconditions.
            match unsafe { libloading::Library::new(file) } {
                Ok(library) => return Ok(library),
                Err(error) => reasons.push(loader_message(&error)),
            }
        }
        Err(self.missing(reasons.join("; ")))
    }

    pub(crate) fn missing(&self, reason: String) -> Error {
        Error::Missing { library: self.title, reason }
    }
}

pub(crate) fn loader_message(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

/// Declares a table of C functions, whose `get()` loads it once a process.
macro_rules! function_table {
    (struct $table:ident in $name:ident { $(fn $function:ident($($argument:ty),* $(,)?) -> $output:ty;)+ }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub(crate) $function: unsafe extern "C" fn($($argument),*) -> $output,)+
            _library: libloading::Library,
        }

        impl $table {
            pub(crate) fn get() -> $crate::Result<&'static Self> {
                static TABLE: std::sync::LazyLock<$crate::Result<$table>> =
                    std::sync::LazyLock::new($table::load);
                TABLE.as_ref().map_err(Clone::clone)
            }

            fn load() -> $crate::Result<Self> {
                let library = $name.open()?;
                let missing = |error| $name.missing($crate::library::loader_message(&error));
                Ok(Self {
                    // SAFETY: the table declares the function as its header does, and keeps the
                    // library open.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(missing)?,)+
                    _library: library,
                })
            }
        }
    };
}
pub(crate) use function_table;

/// Calls a function of a table and checks its code: `call!(caller, cuInit(0))`. It is `unsafe` in
/// the way that the function is.
macro_rules! call {
    ($caller:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let caller = $caller;
        match $crate::library::Caller::enter(caller) {
            Ok(table) => {
                let code = (table.$function)($($argument),*);
                $crate::library::Caller::check(caller, stringify!($function), code)
            }
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use call;

/// What [`call!`] does before and after a function.
pub(crate) trait Caller {
    type Table;

    fn enter(&self) -> Result<&Self::Table>;

    fn failure(&self, function: &'static str, code: Code) -> Error;

    fn check(&self, function: &'static str, code: Code) -> Result<()> {
        if code == SUCCESS { Ok(()) } else { Err(self.failure(function, code)) }
    }
}

/// Copies a library's description of an error code.
///
/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn description(text: *const c_char) -> String {
    if text.is_null() {
        return "unknown error".to_owned();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// A pointer to an object that a library owns.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: the libraries' objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the libraries lock their objects, apart from graphs, which are used through `&mut`.
unsafe impl<T> Sync for Handle<T> {}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use std::ffi::c_int;

    use super::*;

    const ABSENT: LibraryName =
        LibraryName { title: "Absent", files: &["libabsent.so.13", "libabsent.so.12"] };
    const LIBC: LibraryName = LibraryName { title: "C", files: &["libabsent.so.13", "libc.so.6"] };

    #[test]
    fn a_missing_library_names_every_file_tried() {
        let message = ABSENT.open().unwrap_err().to_string();
        for part in ["Absent cannot be loaded", "libabsent.so.13", "libabsent.so.12"] {
            assert!(message.contains(part), "{message}");
        }
    }

    #[test]
    fn a_library_is_found_under_a_later_versioned_name() {
        function_table!(struct Table in LIBC { fn abs(c_int) -> c_int; });
        // SAFETY: `abs` takes any number but the least.
        assert_eq!(unsafe { (Table::get().unwrap().abs)(-3) }, 3);
    }

    #[test]
    fn a_missing_function_is_named() {
        function_table!(struct Table in LIBC { fn cuAbsent() -> Code; });
        let message = Table::get().map(|table| table.cuAbsent).unwrap_err().to_string();
        assert!(message.contains("cuAbsent"), "{message}");
    }
}
