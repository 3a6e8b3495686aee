//! The macro that every wrapper is written in.

/// Defines wrappers, and `ENTRY_POINTS`, which lists them.
///
/// ```text
/// #[reach] fn name(arguments) -> result, behind NEXT, when CONDITION, else BYPASS, parks REDIRECTED => BODY;
/// ```
///
/// | part | meaning |
/// |---|---|
/// | no reach | The name is exported. |
/// | `#[patched]` | It is exported, and libc's function [jumps to the wrapper](crate::patching) as well. |
/// | `#[patched_only]` | The jump is the only way in, which suits a wrapper that is idle unless sockets are promoted. |
/// | `#[patched_with_prologue]` | As `#[patched]`, but a prologue in assembly exports the name. |
/// | `behind` | Where libc's function is kept, if others need it too. |
/// | `when`, `else` | A call that does not meet the condition runs `BYPASS`, and jumps straight to libc. A return that follows a system call is mispredicted, which costs more than the rest of the wrapper. |
/// | `parks` | What a fiber does in place of libc's function, unless it gives `None`. There, `next!()` is that function. |
/// | `wraps` | The same, on every thread. A lock that was taken before the first redirection must be counted too. |
/// | `BODY` | In it, `real!()` is the program's own call, and `direct!()` a closure that makes it and gives a `Result`. |
///
/// Each wrapper also gets a module of its name, whose `real` makes that call with any arguments.
macro_rules! entries {
    (@first $first:expr $(, $second:expr)?) => { $first };
    (@reach) => { $crate::next::Reach::Exported };
    (@reach patched_only) => { $crate::next::Reach::Patched };
    (@reach $patched:ident) => { $crate::next::Reach::Both };
    (@next $name:ident) => { pub static NEXT: $crate::next::Next = $crate::next::Next::new(concat!(stringify!($name), "\0")); };
    (@next $name:ident $next:ident) => { pub use $crate::next::$next as NEXT; };
    (@export [patched_only] $($rest:tt)*) => {};
    (@export [patched_with_prologue] $($rest:tt)*) => { entries!(@front #[inline(never)] [patched] $($rest)*); };
    (@export $($rest:tt)*) => { entries!(@front #[unsafe(no_mangle)] $($rest)*); };
    (@front #[$linkage:meta] [$($reach:ident)?] $name:ident($($argument:ident: $kind:ty),*) -> $result:ty) => {
        #[$linkage]
        pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) -> $result {
            // Another library's wrapper comes first, and its call to libc then reaches this one.
            let is_patched = !stringify!($($reach)?).is_empty();
            if is_patched && !$name::NEXT.interposer().is_null() {
                return $name::interposed($($argument),*);
            }
            $name::serve($($argument),*)
        }
    };
    ($(
        $(#[$reach:ident])? fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $(, behind $next:ident)?
        $(, when $condition:expr)? $(, else $bypass:expr)? $(, parks $parked:expr)? $(, wraps $wrapped:expr)?
        $(=> $body:expr)?;
    )*) => {
        $(
            #[allow(non_snake_case, unused_imports, dead_code)]
            #[allow(clippy::too_many_arguments, clippy::unnecessary_literal_unwrap)]
            pub mod $name {
                use tollfree_blocking::calls;

                use super::*;

                type Function = unsafe extern "C-unwind" fn($($kind),*) -> $result;

                entries!(@next $name $($next)?);

                #[inline(always)]
                pub unsafe fn serve($($argument: $kind),*) -> $result {
                    #[inline(never)]
                    #[allow(unused_variables, unused_macros)]
                    unsafe extern "C-unwind" fn body($($argument: $kind),*) -> $result {
                        macro_rules! real {
                            () => { real($($argument),*) };
                        }
                        macro_rules! direct {
                            () => {
                                std::convert::identity(
                                    #[inline(always)]
                                    move || tollfree_sys::errno::checked(|| real($($argument),*) as isize),
                                )
                            };
                        }
                        entries!(@first $($body,)? real!())
                    }
                    #[cold]
                    #[inline(never)]
                    unsafe extern "C-unwind" fn body_deferring_cancellation($($argument: $kind),*) -> $result {
                        $crate::glibc::deferring_cancellation(move || body($($argument),*))
                    }
                    let has_body = !stringify!($($body)?).is_empty();
                    if !(has_body $(&& $condition)?) {
                        $($bypass;)?
                        real($($argument),*)
                    } else if tollfree_process::thread::current().cancels_anywhere.get() {
                        body_deferring_cancellation($($argument),*)
                    } else {
                        body($($argument),*)
                    }
                }

                /// Where libc's function jumps.
                pub unsafe extern "C-unwind" fn hook($($argument: $kind),*) -> $result {
                    #[cold]
                    #[inline(never)]
                    unsafe extern "C-unwind" fn not_redirected($($argument: $kind),*) -> $result {
                        calls::within_libc(|| serve($($argument),*))
                    }
                    if calls::is_possible() { not_redirected($($argument),*) } else { serve($($argument),*) }
                }

                #[cold]
                #[inline(never)]
                pub unsafe extern "C-unwind" fn interposed($($argument: $kind),*) -> $result {
                    if calls::hooks(u32::MAX).is_some() {
                        return serve($($argument),*);
                    }
                    std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.interposer())($($argument),*)
                }

                #[inline(always)]
                pub unsafe fn real($($argument: $kind),*) -> $result {
                    #[inline(never)]
                    #[allow(unused_macros)]
                    unsafe extern "C-unwind" fn redirected($($argument: $kind),*) -> $result {
                        macro_rules! next {
                            () => { next($($argument),*) };
                        }
                        None$(.or($parked))?$(.or($wrapped))?.unwrap_or_else(|| next!())
                    }
                    let may_park = !stringify!($($parked)?).is_empty() && calls::is_possible();
                    if may_park || !stringify!($($wrapped)?).is_empty() { redirected($($argument),*) } else { next($($argument),*) }
                }

                #[inline(always)]
                pub unsafe fn next($($argument: $kind),*) -> $result {
                    std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.address())($($argument),*)
                }
            }

            entries!(@export [$($reach)?] $name($($argument: $kind),*) -> $result);
        )*

        pub const ENTRY_POINTS: &[$crate::next::EntryPoint] = &[$(
            $crate::next::EntryPoint::new(&$name::NEXT, entries!(@reach $($reach)?), $name::hook as *const ())
        ),*];
    };
}
