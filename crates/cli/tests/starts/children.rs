//! Every way of starting a child, and what must stay as it was.

use crate::support::{Scratch, launched, needs, plain, run};
use crate::{ENTERED, LEFT_OUT, build, executable, library, preloaded, promoted, quietly};

const SEARCHING: [&str; 4] = ["execvp", "execvpe", "execlp", "posix_spawnp"];
const BY_PATH: [&str; 8] = ["execve", "execv", "execl", "execle", "fexecve", "execveat", "syscall", "posix_spawn"];
const RETURNING: [&str; 3] = ["vfork", "system", "popen"];

#[test]
fn every_way_from_every_kind_of_parent_launches_every_kind_of_child() {
    if needs(&["cc", "musl-gcc"]) {
        let files = Scratch::new();
        let parents: [&[&str]; 4] = [&["cc"], &["cc", "-static-pie"], &["musl-gcc"], &["musl-gcc", "-static"]];
        let starters = parents.map(|compiler| build(&files, &compiler.concat(), "starter.c", compiler));
        let children: [(&[&str], _); 3] =
            [(&["cc"], promoted()), (&["musl-gcc"], ENTERED.into()), (&["cc", "-static"], ENTERED.into())];
        for (compiler, expected) in children {
            let program = build(&files, "report", "report.c", compiler);
            for starter in &starters {
                for way in BY_PATH.iter().chain(&RETURNING) {
                    assert_eq!(quietly(launched(starter).arg(way).arg(&program)), expected, "{way}");
                }
                let path = format!("/nowhere::{}", files.root().display());
                for way in SEARCHING {
                    assert_eq!(quietly(launched(starter).args([way, "report"]).env("PATH", &path)), expected, "{way}");
                }
            }
        }
    }
}

#[test]
fn the_look_at_a_program_fits_a_signal_stack_and_keeps_locks() {
    if needs(&["cc", "musl-gcc"]) {
        let files = Scratch::new();
        let cramped = build(&files, "cramped", "cramped.c", &["cc", "-Wl,-z,now"]);
        let program = build(&files, "report", "report.c", &["musl-gcc"]);
        assert_eq!(quietly(launched(&cramped).arg("stack").arg(program)), ENTERED);
        assert_eq!(quietly(launched(&cramped).arg("lock")), "held\n");
    }
}

#[test]
fn a_library_that_is_switched_off_still_keeps_itself_out_of_children() {
    if needs(&["cc", "musl-gcc"]) {
        let files = Scratch::new();
        let starter = build(&files, "starter", "starter.c", &["cc"]);
        let program = build(&files, "report", "report.c", &["musl-gcc"]);
        for way in BY_PATH.iter().chain(&SEARCHING).chain(&RETURNING) {
            assert_eq!(quietly(preloaded(&starter).arg(way).arg(&program).env("TOLLFREE_OFF", "1")), LEFT_OUT, "{way}");
        }
        for way in ["execl", "execle", "execlp"] {
            assert_eq!(quietly(preloaded(&starter).args([way, "/bin/echo"]).env("TOLLFREE_OFF", "1")), "1 2 3 4 5 6\n");
        }
    }
}

#[test]
fn other_preloads_and_variables_stay_whatever_their_number_and_nothing_leaks() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let starter = build(&files, "starter", "starter.c", &["cc"]);
        let source =
            "#include <stdio.h>\nextern char **environ;\nint main(void) { while (*environ) puts(*environ++); }";
        files.write("env.c", source);
        run(plain("cc").args(["-static", "-o", "env", "env.c"]).current_dir(files.root()));
        for (way, count) in [("vfork", 10), ("vfork", 3000), ("posix_spawn", 700), ("posix_spawn", 3000)] {
            let print = |preload: &str, off| {
                let mut command = plain(&starter);
                command.env_clear().envs((0..count).map(|number| (format!("V{number}"), "x")));
                quietly(
                    command
                        .env("REPEATS", "3")
                        .env("TOLLFREE_OFF", off)
                        .env("LD_PRELOAD", preload)
                        .arg(way)
                        .arg(files.path("env")),
                )
            };
            for off in ["0", "1"] {
                let with_ours = print(&format!("libm.so.6 {}:libc.so.6", library()), off);
                let variable = format!("TOLLFREE_LIBRARY={}\n", library());
                assert_eq!(with_ours.contains(&variable), off == "0");
                assert!(with_ours.replace(&variable, "") == print("libm.so.6:libc.so.6", off), "{way} {count} {off}");
            }
        }
    }
}

#[test]
fn a_failing_exec_gives_the_error_of_the_kernel() {
    if needs(&["cc", "mkfifo"]) {
        let files = Scratch::new();
        let starter = build(&files, "starter", "starter.c", &["cc"]);
        run(plain("mkfifo").args(["-m", "755"]).arg(files.path("fifo")));
        let image = std::fs::read(&starter).unwrap();
        let targets = [
            files.path("missing"),
            files.path("fifo"),
            files.root().into(),
            files.write("unexecutable", &image),
            executable(&files, "cut", &image[..100]),
            executable(&files, "empty", ""),
            executable(&files, "orphan", "#!/nowhere\n"),
            executable(&files, "circle", format!("#!{}\n", files.path("circle").display())),
        ];
        for target in &targets {
            for way in ["execve", "posix_spawn", "bad_path"] {
                let expected = quietly(plain(&starter).arg(way).arg(target));
                assert_ne!(expected, "");
                assert_eq!(quietly(launched(&starter).arg(way).arg(target)), expected, "{way} {target:?}");
            }
        }
    }
}

#[test]
fn each_version_of_a_function_keeps_its_behaviour() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        let (program, script) =
            (build(&files, "versions", "versions.c", &["cc"]), executable(&files, "bare", "exit 3"));
        let expected = quietly(plain(&program).arg(&script));
        let lines: Vec<_> = expected.lines().collect();
        assert!(lines.chunks(2).all(|versions| versions[0] != versions[1]), "{expected}");
        assert_eq!(quietly(launched(&program).arg(&script)), expected);
        assert_eq!(quietly(preloaded(&program).arg(&script).env("TOLLFREE_OFF", "1")), expected);
    }
}
