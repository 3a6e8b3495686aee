//! What every type that owns a descriptor has in common with its namesake in the standard library.

pub(crate) use tollfree_runtime::{owns_descriptor, reads_and_writes_by_reference};

/// Defines methods that never wait, by calling those of the same name on `.$field`.
macro_rules! forward {
    ($field:tt: $($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self $(, $argument: $kind)*) -> std::io::Result<$result> {
            self.$field.$name($($argument),*)
        }
    )*};
}

pub(crate) use forward;
