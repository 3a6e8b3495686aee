//! `tollfree top`, in a terminal that tmux provides.

use crate::scene::{Pair, attempt, json};
use crate::support::{Address, Process, Scratch, TOLLFREE, eventually, needs, plain};

#[test]
fn it_draws_a_live_process_and_gives_the_terminal_back() {
    if !needs(&["python3", "tmux"]) {
        return;
    }
    let (pair, files) = (Pair::promoted("ping", r"rename(b'seen\x1b[2J')"), Scratch::new());
    let tmux = |words: &[&str]| {
        let output = plain("tmux").arg("-S").arg(files.path("socket")).args(words).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    };
    let _server = Process::start(plain("tmux").args(["-D", "-f", "/dev/null", "-S"]).arg(files.path("socket")));
    eventually("tmux listens", || Address::Unix(files.path("socket")).is_listening());
    let script = r#""$0" top --interval 50ms; echo "status $?"; cat"#;
    tmux(&["new-session", "-d", "-x", "150", "-y", "100", "sh", "-c", script, TOLLFREE]);
    let screen = || tmux(&["capture-pane", "-p"]);
    let is_ours =
        |line: &str| line.contains(&format!("{} seen\\u{{1b}}[2J", pair.server.pid())) && line.contains("1/1");
    eventually("its bytes flow", || screen().lines().any(|line| is_ours(line) && line.contains("iB")));
    tmux(&["send-keys", "q"]);
    eventually("it ends", || screen().trim() == "status 0");
}

#[test]
fn without_a_terminal_it_prints_one_sample() {
    if needs(&["python3"]) {
        let pair = Pair::promoted("ping", "");
        assert!(attempt(&["top"]).2.contains("needs a terminal"));
        let processes = json(&attempt(&["top", "--json"]).1)["processes"].take();
        assert!(processes.as_array().unwrap().iter().any(|process| process["pid"] == pair.client.pid()));
    }
}
