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
