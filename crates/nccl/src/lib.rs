//! NCCL's C API. docs/nccl.md lists what differs, and include/nccl.h declares it.
//!
//! Each function is safe to call under the conditions that NCCL documents for it.

/// Defines entry points, each with its `pnccl` profiling alias. The body gives an [`ApiResult`](status::ApiResult), or a
/// `Result<(), NcclError>`, and no panic leaves it.
macro_rules! export {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        export_with_pnccl! {
            $(#[$attribute])*
            fn $name($($argument: $type),*) -> std::ffi::c_int {
                $crate::status::guard(stringify!($name), || $body)
            }
        }
    )*};
}

macro_rules! export_with_pnccl {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        const _: () = {
            $(#[$attribute])*
            #[allow(clippy::too_many_arguments, reason = "the ABI sets them")]
            unsafe fn shared($($argument: $type),*) -> $result $body

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> $result {
                // SAFETY: the conditions are the same.
                unsafe { shared($($argument),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> $result {
                // SAFETY: as above.
                unsafe { shared($($argument),*) }
            }
        };
    )*};
}

mod calls;
mod config;
mod destroy;
mod encryption;
mod extensions;
mod group;
mod handle;
mod handle_cache;
mod init;
mod memory;
mod operators;
mod queries;
mod status;
mod suspend;
mod teams;
mod unsupported;
mod windows;
