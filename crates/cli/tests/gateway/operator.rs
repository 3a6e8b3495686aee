//! What `stat`, `top`, `doctor` and `survey` show of gateways.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::hosts::{Host, PACED, PATIENT, Pair, hosts, link};
use crate::support::{Process, TOLLFREE, eventually, needs, plain, run};

/// The JSON of a command, once it is as wanted.
#[track_caller]
fn await_json(command: &mut Command, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut report = Value::Null;
    command.arg("--json");
    eventually(&format!("{command:?} gives what is wanted"), || {
        let (_, output) = Process::start(command).wait();
        report = serde_json::from_str(&output).unwrap();
        eprintln!("{report}");
        is_wanted(&report)
    });
    report
}

#[track_caller]
fn await_finding(doctor: &mut Command, cause: &str, evidence: &str, fix: &str) {
    let has = |text: &Value, part| text.as_str().unwrap().contains(part);
    let is_it = |it: &Value| it["cause"] == cause && has(&it["evidence"], evidence) && has(&it["fix"], fix);
    await_json(doctor.args(["--for", "50ms"]), |report| {
        report["verdict"] == "no-gain" && report["findings"].as_array().unwrap().iter().any(is_it)
    });
}

/// Waits for the verdict `no-gain` with this cause, whose evidence and fix have these parts.
#[track_caller]
pub fn assert_diagnosis(pid: u32, cause: &str, evidence: &str, fix: &str) {
    await_finding(&mut about("doctor", pid), cause, evidence, fix);
}

fn about(command: &str, pid: u32) -> Command {
    let mut tollfree = plain(TOLLFREE);
    tollfree.args([command, &pid.to_string()]);
    tollfree
}

/// A pid namespace on a host, from which no other host's processes can be seen.
struct View<'a> {
    host: &'a Host,
    init: Process,
    options: [String; 2],
}

impl<'a> View<'a> {
    fn of(host: &'a Host) -> Self {
        let mut init =
            Process::start(host.inside.enter().args(["unshare", "--pid", "--mount-proc", "--kill-child", "cat"]));
        init.ask("started");
        let options = ["--pid=/proc/PID/ns/pid_for_children", "--mount=/proc/PID/ns/mnt"];
        Self { host, options: options.map(|it| it.replace("PID", &init.pid().to_string())), init }
    }

    /// The words that start a program in it.
    fn wrapper(&self) -> [&str; 3] {
        ["nsenter", &self.options[0], &self.options[1]]
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = self.host.inside.enter();
        command.args(self.wrapper()).args(words);
        command
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        self.init.kill();
    }
}

#[test]
fn stat_shows_the_gateway_of_a_program_and_a_gateway_itself() {
    let Some([a, b]) = hosts() else { return };
    let ([near, _far], mut pair) = (link(&a, &b, PATIENT), Pair::paced(&a, &b, 7000, ""));
    near.assert_carries(&mut pair);
    let (pid, folder) = (near.process.pid(), a.folder.to_str().unwrap());
    let is_carrying = |report: &Value| report["gateways"][0]["peers"][0]["carried"] == 1;
    for (subject, processes) in [(pair.client.pid, 1), (pid, 0)] {
        let mut report = await_json(&mut about("stat", subject), is_carrying);
        assert_eq!(report["processes"].as_array().unwrap().len(), processes);
        let counts = report["gateways"][0]["peers"][0]["counts"].take();
        assert!(["in_bytes", "out_bytes", "pieces", "messages"].iter().all(|name| counts[name].as_u64() > Some(0)));
        let peer = json!({"address": b.address(), "link": "up", "explanation": null, "carried": 1, "waiting": 0, "counts": null});
        let gateway = json!({
            "pid": pid, "folder": folder, "error": null, "listen": a.address(), "provider": "tcp", "always": true,
            "draining": false, "peers": [peer],
        });
        assert_eq!(report["gateways"], json!([gateway]));
        await_json(about("doctor", subject).args(["--for", "50ms"]), |report| report["verdict"] == "gaining");
    }
    let title = format!(
        "gateway in {folder} (pid {pid}): listening on 10.0.0.2:7400, provider tcp, --always; 1 of 1 peers linked"
    );
    let is_row = |line: &str| line.split_whitespace().take(3).eq(["10.0.0.3:7400", "1", "0"]) && line.ends_with(" up");
    eventually("the text has the link", || {
        let text = run(&mut about("stat", pid));
        text.starts_with(&title) && text.lines().any(is_row)
    });
    let series = format!(
        r#"tollfree_gateway_connections{{folder="{folder}",index="0",peer="10.0.0.3:7400",state="carried"}} 1"#
    );
    let mut metrics = String::new();
    eventually("the host's metrics have it", || {
        metrics =
            run(plain(TOLLFREE).args(["stat", "--all", "--prometheus", "--state"]).arg(a.scene.scratch.path("sums")));
        metrics.lines().any(|line| line == series)
    });
    if needs(&["promtool"]) {
        let mut promtool = Process::start(plain("promtool").args(["check", "metrics"]));
        promtool.tell(metrics.trim_end());
        promtool.finish();
    }
    near.assert_carries(&mut pair);
}

#[test]
fn doctor_says_what_a_stalled_connection_waits_for() {
    let Some([a, b]) = hosts() else { return };
    let ([near, far], mut pair) = (link(&a, &b, PATIENT), Pair::paced(&a, &b, 7000, ""));
    near.assert_carries(&mut pair);
    drop(far);
    assert_diagnosis(pair.client.pid, "gateway-down", "has no link to 10.0.0.3:7400", "10.0.0.3:7400");
    let far = b.gateway(&a, PATIENT);
    near.process.signal(Signal::STOP);
    assert_diagnosis(near.process.pid(), "gateway-down", "does not answer", "restart the gateway");
    near.process.signal(Signal::CONT);
    far.assert_carries(&mut pair);
}

#[test]
fn survey_and_doctor_advise_a_gateway_for_a_busy_host_and_top_shows_it_at_work() {
    const ADVICE: &str = "here: tollfree gateway --listen 10.0.0.2:7400 --peer 10.0.0.3:7400;";
    let Some([a, b]) = hosts().filter(|_| needs(&["tmux"])) else { return };
    let view = View::of(&a);
    let wrapper = view.wrapper();
    let start = |port, connections, options| {
        Pair::start(a.program().under(&wrapper), b.program(), b.at(port), connections, options)
    };
    let folder = format!("TOLLFREE_RENDEZVOUS={}", a.folder.display());
    let survey = || view.command(&["env", &folder, TOLLFREE, "survey", "--seconds", "0.2"]);
    let await_host = |busy: u64, verdict: &str| {
        let is_it = |host: &Value| host["busy_connections"].as_u64() >= Some(busy) && host["verdict"] == verdict;
        await_json(&mut survey(), |report| is_it(&report["hosts"][0]))["hosts"][0].take()
    };

    let one = start(7000, 1, PACED);
    await_finding(&mut view.command(&[TOLLFREE, "doctor", "--running", "peer"]), "no-gateway", "another host", ADVICE);
    assert_eq!(await_host(1, "little")["apply"], Value::Null);
    drop(one);
    let long = start(7001, 20, "size=30000");
    assert_eq!(await_host(20, "little")["with_short_writes"], 0);
    drop(long);
    let many = start(7002, 32, "");
    let host = await_host(16, "gateway");
    assert_eq!([&host["address"], &host["programs"][0], &host["link"]], ["10.0.0.3", "peer", "no-gateway"]);
    assert!(host["apply"].as_str().unwrap().contains(ADVICE), "{host}");
    eventually("the text says so too", || run(&mut survey()).contains(ADVICE));
    drop(many);

    let ([near, _far], mut pair) = (link(&a, &b, PATIENT), start(7003, 2, PACED));
    near.assert_carries(&mut pair);
    assert_eq!(await_host(0, "carried")["link"], "up");
    // libfabric signals itself over a socket pair, whose holder this view hides. No doorbell or link may pass for a pair.
    let pairs = await_json(&mut survey(), |_| true)["pairs"].take();
    let is_libfabrics = |pair: &Value| pair["address"] == "socketpair" && pair["client"]["pids"] == json!([]);
    assert!(pairs.as_array().unwrap().iter().all(is_libfabrics), "{pairs}");
    let socket = a.scene.scratch.path("tmux");
    let tmux = |words: &[&str]| run(view.command(&["tmux", "-f", "/dev/null", "-S"]).arg(&socket).args(words));
    tmux(&["new-session", "-d", "-x", "150", "-y", "30", TOLLFREE, "top", "--interval", "50ms"]);
    let is_row = |line: &str| {
        let cells = Vec::from_iter(line.trim_matches(['│', 'x']).split_whitespace());
        matches!(cells[..], ["10.0.0.3:7400", "2", "0", rate, _, _, "0", "up"] if rate != "0")
    };
    eventually("top shows the link's bytes", || tmux(&["capture-pane", "-p"]).lines().any(is_row));
    near.assert_carries(&mut pair);
}
