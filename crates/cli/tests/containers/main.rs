//! Promotion across network namespaces and through NAT. Every network, rule and mount is in namespaces of a test's own.

#[path = "../support/mod.rs"]
mod support;

mod folder;
mod network;
mod podman;
mod routes;
mod rules;
mod scene;
mod strangers;
mod wrong_peer;
