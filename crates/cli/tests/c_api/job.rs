//! `tollfree_job.h`.

use std::process;

use crate::build;
use crate::support::{CProgram, FFI, Process, needs, plain, run};

#[test]
fn every_function_works_on_one_host_and_over_the_network() {
    if needs(&["cc", "ip", "unshare"]) {
        let program = build("job.c", &[]);
        run(&mut plain(&program));
        if env!("EMBEDDED_LIBRARY_HAS_FABRIC") == "true" && rustix::process::geteuid().is_root() {
            let mut command = plain("unshare");
            command.args(["--net", "sh", "-c", "ip link set dev lo up && exec \"$0\" env"]).arg(program.as_ref());
            command.env("TOLLFREE_TRANSPORT", "fabric").env("TOLLFREE_LISTEN", "127.0.0.1:0");
            run(command.env("TOLLFREE_SECRET", "the-secret-of-this-test"));
        }
    }
}

#[test]
fn pi_is_the_same_alone_and_on_three_nodes() {
    if needs(&["cc"]) {
        let program = CProgram::build(format!("{FFI}/../job/examples/pi.c"), &[]);
        assert_eq!(run(&mut plain(&program)), "3.141592654 on 1 nodes\n");
        let job = format!("c-example-{}", process::id());
        let variables = |node| [("TOLLFREE_JOB", &*job), ("TOLLFREE_NODES", "3"), ("TOLLFREE_NODE", node)];
        let nodes = ["0", "1", "2"].map(|node| Process::start(plain(&program).envs(variables(node))));
        assert_eq!(nodes.map(Process::finish), ["3.141592654 on 3 nodes\n", "", ""]);
    }
}
