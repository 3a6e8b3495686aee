//! Nothing outside the folder is served.

use std::thread;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tollfree_httpd::Model;

use crate::fixture::Fixture;

on_every_model!(
    dots_do_not_lead_outside,
    links_do_not_lead_outside,
    links_within_the_folder_are_followed,
    a_folder_that_turns_into_a_link_does_not_lead_outside,
);

fn dots_do_not_lead_outside(model: Model) {
    let server = Fixture::new(model);
    server.write("inner/file", "");
    for start in ["/../", "/inner/../../", "/%2e%2e/", "/.%2E%2f", "//..//", "http://test/../"] {
        assert_eq!(server.get(&format!("{start}secret.txt")).status, 400, "{start}");
    }
    let absolute = server.path("../secret.txt").canonicalize().unwrap();
    for target in ["/%252e%252e/secret.txt", "/..\\secret.txt", &format!("/{}", absolute.display())] {
        assert_eq!(server.get(target).status, 404, "{target}");
    }
}

fn links_do_not_lead_outside(model: Model) {
    let server = Fixture::new(model);
    server.write("inner/file", "");
    server.write("../site-private/file", "secret");
    let outside = server.path("..").canonicalize().unwrap();
    server.link("relative", "../secret.txt");
    server.link("absolute", outside.join("secret.txt"));
    server.link("through", server.path("../secret.txt"));
    server.link("sibling", outside.join("site-private/file"));
    server.link("chain", "relative");
    server.link("up", "..");
    server.link("inner/top", "..");
    server.link("inner/deep", "top/../secret.txt");
    server.link("inner/index.html", "../../secret.txt");
    server.link("dangling", "../missing");
    server.link("loop", "loop");
    let missing = server.get("/missing");
    let links = ["relative", "absolute", "through", "sibling", "chain", "inner/deep", "inner/", "dangling", "loop"];
    for name in links.into_iter().chain(["up", "up/secret.txt", "up/site/page.txt", "inner/top/up/secret.txt"]) {
        assert_eq!(server.get(&format!("/{name}")).summary(), missing.summary(), "{name}");
    }
}

fn links_within_the_folder_are_followed(model: Model) {
    let server = Fixture::new(model);
    server.write("inner/file", "");
    server.link("relative", "./page.txt");
    server.link("inner/absolute", server.path("page.txt"));
    server.link("inner/back", "../relative");
    server.link("inner/top", server.path(""));
    server.link("alias", server.path("inner"));
    for name in ["relative", "inner/absolute", "inner/back", "alias/back", "alias/top/page.txt"] {
        assert_eq!(server.get(&format!("/{name}")).summary(), (200, "0123456789"), "{name}");
    }
    assert_eq!(server.get("/alias/top").field("location"), "/alias/top/");
}

fn a_folder_that_turns_into_a_link_does_not_lead_outside(model: Model) {
    let server = Fixture::new(model);
    server.write("inner/secret.txt", "public");
    server.link("other", "..");
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut client = server.connect();
            // Each spelling of the name is looked up afresh.
            for slashes in 1..500 {
                let reply = client.get(&format!("{}inner/secret.txt", "/".repeat(slashes)));
                assert!(reply.status == 404 || reply.summary() == (200, "public"), "{:?}", reply.summary());
            }
        });
        while !reader.is_finished() {
            renameat_with(CWD, server.path("inner"), CWD, server.path("other"), RenameFlags::EXCHANGE).unwrap();
        }
    });
}
