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
    dot_files_are_served_only_if_allowed,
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

fn dot_files_are_served_only_if_allowed(model: Model) {
    let hidden = [".env", ".git/config", "a/.b/c", "a/.d", ".well-known/.key", ".well-known2/a", "..data/a", "..."];
    let public = [".well-known/security.txt", "realm/.well-known/configuration", "a/b.c", "a/d."];
    for allowed in [false, true] {
        let server = Fixture::with(model, |config| config.dotfiles = allowed);
        hidden.iter().chain(&public).for_each(|name| server.write(name, "text"));
        server.write(".git/index.html", "text");
        server.link("relative", ".env");
        server.link("absolute", server.path(".git/config"));
        server.link("folder", "a/.b");
        server.link("chain", "relative");
        server.link("a/index.html", "../.env");
        server.link(".alias", "a/b.c");
        let spelled = ["%2eenv", "%2Egit%2fconfig", "a%2F%2Eb/c", "/./.env", ".well-known/../.env", ".env?a", ".git/"];
        let linked = ["relative", "absolute", "folder/c", "chain", "a/", ".alias"];
        let missing = server.get("/missing");
        // The second time, the kernel has every name in its cache.
        for name in hidden.iter().chain(&spelled).chain(&linked).flat_map(|name| [name; 2]) {
            let expected = if allowed { (200, "text") } else { missing.summary() };
            assert_eq!(server.get(&format!("/{name}")).summary(), expected, "{name}");
        }
        assert_eq!(["/.git", "/folder"].map(|name| server.get(name).status), [if allowed { 301 } else { 404 }; 2]);
        server.link("mounted", "..data/a");
        for name in public.iter().chain(&[".git/../a/b.c", "mounted"]) {
            assert_eq!(server.get(&format!("/{name}")).summary(), (200, "text"), "{name}");
        }
    }
}
