//! The library brings no other library into a process, and its own unwinder gets along with the system's.

use crate::support::{Scratch, launched, needs, plain, run};
use crate::{build, quietly};

#[test]
fn a_plugin_gets_its_own_libgcc() {
    if needs(&["cc"]) {
        let files = Scratch::new();
        files.write("newer.c", "int from_a_newer_gcc(void) { return 42; }");
        files.write("plugin.c", "int from_a_newer_gcc(void);\nint answer(void) { return from_a_newer_gcc(); }");
        files.write(
            "host.c",
            r#"#include <dlfcn.h>
            #include <err.h>
            int main(void) { if (!dlopen("./plugin.so", RTLD_NOW)) errx(1, "%s", dlerror()); }"#,
        );
        for arguments in [
            "-shared -nostdlib -fPIC -Wl,-soname,libgcc_s.so.1 -o libgcc_s.so.1 newer.c",
            "-shared -nostdlib -fPIC -Wl,-rpath,$ORIGIN -o plugin.so plugin.c libgcc_s.so.1",
            "-o host host.c -ldl",
        ] {
            run(plain("cc").args(arguments.split(' ')).current_dir(files.root()));
        }
        assert_eq!(quietly(launched(files.path("host")).current_dir(files.root())), "");
    }
}

#[test]
fn cancellation_and_exceptions_pass_through_the_wrappers() {
    if needs(&["c++"]) {
        let files = Scratch::new();
        let program = build(&files, "unwinding", "unwinding.cc", &["c++", "-fnon-call-exceptions"]);
        assert_eq!(quietly(&mut launched(program)), "cancelled\nthrown\ncaught\n");
    }
}

/// `dlopen` has about 0x680 bytes of static thread-local storage to give, and other libraries want some too.
#[test]
fn the_library_leaves_thread_local_storage_for_others() {
    if needs(&["readelf"]) {
        let library = run(launched("printenv").arg("LD_PRELOAD").env_remove("LD_PRELOAD"));
        let headers = run(plain("readelf").args(["--segments", "--wide", library.trim_end()]));
        let size = headers.lines().find_map(|line| line.trim().strip_prefix("TLS ")?.split_whitespace().nth(4));
        assert!(u32::from_str_radix(&size.unwrap()[2..], 16).unwrap() <= 0x5c0, "{size:?}");
    }
}
