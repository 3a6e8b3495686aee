//! What a client sees. Every test runs once on each model, against a server of its own on a loopback port.

/// Makes four tests of each function, which takes a `Model`.
macro_rules! on_every_model {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use tollfree_httpd::Model;
            #[test] fn cluster() { super::$name(Model::Cluster) }
            #[test] fn thread() { super::$name(Model::Thread) }
            #[test] fn pool() { super::$name(Model::Pool) }
            #[test] fn event_loop() { super::$name(Model::Async) }
        }
    )*};
}

mod changes;
mod client;
mod conditions;
mod confinement;
mod connections;
mod files;
mod fixture;
mod limits;
mod models;
mod ranges;
mod shutdown;
