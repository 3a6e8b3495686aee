//! A threaded server that shares one epoll set by `EPOLLONESHOT`.

use crate::source;
use crate::support::{Counters, Process, Scratch, launched_with, needs, plain, run};

#[test]
fn it_keeps_serving_while_promoted_clients_close() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let program = files.path("one_shot");
        run(plain("cc").args(["-O1", "-Wall", "-pthread", "-o"]).arg(&program).arg(source("one_shot.c")));
        let mut server = Process::start(&mut launched_with(&["--promote-after", "2"], &program));
        assert_eq!(server.line(), "done");
        Counters::of(&server).assert_promoted();
    }
}
