//! MIT Kerberos's GSSAPI library (RFC 2744), loaded on first use. Calls may block on the KDC.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use hydrofoil_conf::{Error, Result};

const LIBRARY_NAME: &str = "libgssapi_krb5.so.2";

const COMPLETE: u32 = 0;
const CONTINUE_NEEDED: u32 = 1;
const INITIATE: c_int = 1;
const GENERAL_CODE: c_int = 1;
const MECHANISM_CODE: c_int = 2;
/// Mutual authentication, replay and sequence detection, confidentiality and integrity. No delegation.
const CONTEXT_FLAGS: u32 = 2 | 4 | 8 | 16 | 32;

static KERBEROS: Oid = Oid::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02");
static PRINCIPAL_NAME: Oid = Oid::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02\x01");

type Handle = *mut c_void;
type Minor = *mut u32;

#[repr(C)]
struct Oid {
    length: u32,
    elements: *const u8,
}

// SAFETY: it points at constant bytes.
unsafe impl Sync for Oid {}

#[repr(C)]
struct OidSet {
    count: usize,
    elements: *const Oid,
}

#[repr(C)]
struct Buffer {
    length: usize,
    value: *const u8,
}

#[repr(C)]
struct KeyValueSet {
    count: u32,
    elements: *const [*const c_char; 2],
}

macro_rules! library {
    ($($function:ident($($argument:ty),*);)*) => {
        pub struct Library {
            $($function: unsafe extern "C" fn(Minor, $($argument),*) -> u32,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load(name: &str) -> Result<Self> {
                let refuse = |error: libloading::Error| {
                    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                    Error::external(format!(
                        "Kerberos needs the library {name}: {cause}; install libgssapi-krb5-2 (Debian) or krb5-libs \
                         (Red Hat), and restart the server"
                    ))
                };
                // SAFETY: the types are those of gssapi.h, gssapi_ext.h and gssapi_krb5.h, and the pointers are kept
                // together with the library.
                unsafe {
                    let loaded = libloading::Library::new(name).map_err(refuse)?;
                    Ok(Self { $($function: *loaded.get(stringify!($function)).map_err(refuse)?,)* _loaded: loaded })
                }
            }
        }
    };
}

library! {
    gss_import_name(*const Buffer, *const Oid, *mut Handle);
    gss_release_name(*mut Handle);
    gss_acquire_cred_from(Handle, u32, *const OidSet, c_int, *const KeyValueSet, *mut Handle, *mut Handle, *mut u32);
    gss_release_cred(*mut Handle);
    gss_inquire_cred(Handle, *mut Handle, *mut u32, *mut c_int, *mut Handle);
    gss_display_name(Handle, *mut Buffer, *mut *const Oid);
    gss_krb5_ccache_name(*const c_char, *mut *const c_char);
    gss_init_sec_context(
        Handle, *mut Handle, Handle, *const Oid, u32, u32, Handle, *const Buffer, *mut Handle, *mut Buffer, *mut u32,
        *mut u32
    );
    gss_delete_sec_context(*mut Handle, *mut Buffer);
    gss_wrap(Handle, c_int, u32, *const Buffer, *mut c_int, *mut Buffer);
    gss_unwrap(Handle, *const Buffer, *mut Buffer, *mut c_int, *mut u32);
    gss_display_status(u32, c_int, *const Oid, *mut u32, *mut Buffer);
    gss_release_buffer(*mut Buffer);
}

/// The initiator's side of a security context, with the thread's default tickets.
pub struct Context {
    target: Name,
    handle: Handle,
}

// SAFETY: a context is tied to no thread, and every use takes `&mut self`.
unsafe impl Send for Context {}

struct Name {
    gssapi: &'static Library,
    handle: Handle,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Library>> = LazyLock::new(|| Library::load(LIBRARY_NAME));
        LOADED.as_ref().map_err(Error::clone)
    }

    /// The seconds left on the ticket in `store`. If that names a `client_keytab`, a missing ticket is fetched, and
    /// so is one that is past half of its life.
    pub fn acquire_ticket(&'static self, principal: Option<&str>, store: &[(&CStr, &CStr)]) -> Result<u32> {
        let name = principal.map(|principal| self.name(principal)).transpose()?;
        let pairs: Vec<_> = store.iter().map(|(key, value)| [key.as_ptr(), value.as_ptr()]).collect();
        let store = KeyValueSet { count: pairs.len() as u32, elements: pairs.as_ptr() };
        let (mut credential, mut seconds) = (null_mut(), 0);
        // SAFETY: every pointer outlives the call, and the credential is released once.
        unsafe {
            self.checked(|minor| {
                (self.gss_acquire_cred_from)(
                    minor,
                    name.as_ref().map_or(null_mut(), |name| name.handle),
                    0,
                    &OidSet { count: 1, elements: &KERBEROS },
                    INITIATE,
                    if pairs.is_empty() { null() } else { &store },
                    &mut credential,
                    null_mut(),
                    &mut seconds,
                )
            })?;
            (self.gss_release_cred)(&mut 0, &mut credential);
        }
        Ok(seconds)
    }

    /// Whose this thread's default tickets are.
    pub fn default_principal(&'static self) -> Result<String> {
        let mut name = Name { gssapi: self, handle: null_mut() };
        // SAFETY: every pointer is null or outlives the call, and `name` releases its handle.
        let (shown, text) = unsafe {
            self.checked(|minor| {
                (self.gss_inquire_cred)(minor, null_mut(), &mut name.handle, null_mut(), null_mut(), null_mut())
            })?;
            self.output(|text| self.checked(|minor| (self.gss_display_name)(minor, name.handle, text, null_mut())))
        };
        shown.map(|_| String::from_utf8_lossy(&text).into_owned())
    }

    /// Sets where this thread's default tickets are, for every user of the library. `None` is the process's place.
    pub fn use_cache_on_this_thread(&self, cache: Option<&CStr>) -> Result<()> {
        let cache = cache.map_or(null(), CStr::as_ptr);
        // SAFETY: the library copies the name.
        self.checked(|minor| unsafe { (self.gss_krb5_ccache_name)(minor, cache, null_mut()) }).map(drop)
    }

    pub fn context(&'static self, server_principal: &str) -> Result<Context> {
        Ok(Context { target: self.name(server_principal)?, handle: null_mut() })
    }

    fn name(&'static self, principal: &str) -> Result<Name> {
        let (text, mut handle) = (Buffer::of(principal.as_bytes()), null_mut());
        // SAFETY: the library copies the text.
        self.checked(|minor| unsafe { (self.gss_import_name)(minor, &text, &PRINCIPAL_NAME, &mut handle) })?;
        Ok(Name { gssapi: self, handle })
    }

    /// Whether the call completed. A replayed or missing message counts as a failure.
    fn checked(&self, call: impl FnOnce(Minor) -> u32) -> Result<bool> {
        let mut minor = 0;
        let (code, kind) = match call(&mut minor) {
            major @ (COMPLETE | CONTINUE_NEEDED) => return Ok(major == COMPLETE),
            major if minor == 0 => (major, GENERAL_CODE),
            _ => (minor, MECHANISM_CODE),
        };
        // SAFETY: the library fills the buffer or leaves it empty.
        let (_, text) =
            unsafe { self.output(|text| (self.gss_display_status)(&mut 0, code, kind, null(), &mut 0, text)) };
        Err(Error::external(String::from_utf8_lossy(&text)))
    }

    /// # Safety
    /// `call` must leave the buffer empty, or have the library fill it.
    unsafe fn output<T>(&self, call: impl FnOnce(*mut Buffer) -> T) -> (T, Vec<u8>) {
        let mut buffer = Buffer { length: 0, value: null() };
        let result = call(&mut buffer);
        if buffer.value.is_null() {
            return (result, Vec::new());
        }
        // SAFETY: the library allocated these bytes, and they are copied before it frees them.
        unsafe {
            let bytes = std::slice::from_raw_parts(buffer.value, buffer.length).to_vec();
            (self.gss_release_buffer)(&mut 0, &mut buffer);
            (result, bytes)
        }
    }
}

impl Context {
    /// Takes the server's token, which is empty at first. Returns ours, and whether the context is established.
    pub fn step(&mut self, token: &[u8]) -> Result<(Vec<u8>, bool)> {
        let gssapi = self.target.gssapi;
        // SAFETY: the handles are null or live, and every pointer outlives the call.
        let (is_established, token) = unsafe {
            gssapi.output(|output| {
                gssapi.checked(|minor| {
                    (gssapi.gss_init_sec_context)(
                        minor,
                        null_mut(),
                        &mut self.handle,
                        self.target.handle,
                        &KERBEROS,
                        CONTEXT_FLAGS,
                        0,
                        null_mut(),
                        &Buffer::of(token),
                        null_mut(),
                        output,
                        null_mut(),
                        null_mut(),
                    )
                })
            })
        };
        Ok((token, is_established?))
    }

    /// Signs the message, and encrypts it if asked.
    pub fn wrap(&mut self, message: &[u8], encrypt: bool) -> Result<Vec<u8>> {
        let (gssapi, input) = (self.target.gssapi, Buffer::of(message));
        // SAFETY: as in `step`.
        let (result, token) = unsafe {
            gssapi.output(|output| {
                gssapi.checked(|minor| {
                    (gssapi.gss_wrap)(minor, self.handle, encrypt.into(), 0, &input, null_mut(), output)
                })
            })
        };
        result.map(|_| token)
    }

    /// The verified message, and whether it was encrypted. Despite its header file, the library may rearrange `token`.
    pub fn unwrap(&mut self, token: &mut [u8]) -> Result<(Vec<u8>, bool)> {
        let input = Buffer { length: token.len(), value: token.as_mut_ptr() };
        let (gssapi, mut encrypted) = (self.target.gssapi, 0);
        // SAFETY: as in `step`, and the token may be written to.
        let (result, message) = unsafe {
            gssapi.output(|output| {
                gssapi.checked(|minor| {
                    (gssapi.gss_unwrap)(minor, self.handle, &input, output, &mut encrypted, null_mut())
                })
            })
        };
        result.map(|_| (message, encrypted != 0))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the library refuses a null one.
        unsafe { (self.target.gssapi.gss_delete_sec_context)(&mut 0, &mut self.handle, null_mut()) };
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (self.gssapi.gss_release_name)(&mut 0, &mut self.handle) };
    }
}

impl Oid {
    const fn new(encoded: &'static [u8]) -> Self {
        Self { length: encoded.len() as u32, elements: encoded.as_ptr() }
    }
}

impl Buffer {
    fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len(), value: bytes.as_ptr() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_packages() {
        let message = Library::load("libgssapi_absent.so").err().unwrap().message;
        assert!(message.contains("libgssapi_absent.so") && message.contains("libgssapi-krb5-2"), "{message}");
    }
}
