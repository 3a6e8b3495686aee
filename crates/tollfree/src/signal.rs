//! Signals, as values to wait for or to [`select!`](crate::select!) on.
//!
//! ```
//! use tollfree::signal::{SIGHUP, SIGTERM, Signals};
//!
//! let signals = Signals::new([SIGHUP, SIGTERM])?;
//! # rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM)?;
//! while signals.wait()? == SIGHUP {
//!     // Read the settings again.
//! }
//! # std::io::Result::Ok(())
//! ```

pub use tollfree_runtime::Signals;

macro_rules! signals {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub const $name: i32 = libc::$name;
    )*};
}

signals! {
    /// A child has ended or stopped.
    SIGCHLD,
    /// The terminal has gone. A server takes it as a request to read its settings again.
    SIGHUP,
    /// Ctrl-C.
    SIGINT,
    /// Ctrl-\.
    SIGQUIT,
    /// A request to end.
    SIGTERM,
    /// It means what the program says.
    SIGUSR1,
    /// So does this.
    SIGUSR2,
    /// The terminal has a new size.
    SIGWINCH,
}
