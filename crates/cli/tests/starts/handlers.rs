//! Programs whose runtimes rely on signal handlers.

use crate::support::{Scratch, launched, needs};
use crate::{build, quietly};

#[test]
fn an_exception_from_a_handler_ends_the_blocked_call() {
    if needs(&["c++"]) {
        let files = Scratch::new();
        let program = build(&files, "throws", "throws.cc", &["c++", "-fnon-call-exceptions"]);
        assert_eq!(quietly(&mut launched(program)), "ring closed\n".repeat(3));
    }
}

#[test]
fn a_jvm_with_a_socket_still_turns_its_faults_into_exceptions() {
    const SOURCE: &str = r#"
        class Faults {
            static int deep(int depth) { return deep(depth + 1) + 1; }
            static int length(int[] array) { return array.length; }
            public static void main(String[] arguments) throws Exception {
                java.nio.channels.SocketChannel.open();
                try { length(null); } catch (NullPointerException error) { System.out.println("null"); }
                try { deep(0); } catch (StackOverflowError error) { System.out.println("overflow"); }
            }
        }"#;
    if needs(&["java", "javac"]) {
        let files = Scratch::new();
        // With this option the JVM complains if a handler that it reads back is not its own.
        assert_eq!(
            quietly(launched("java").arg("-Xcheck:jni").arg(files.write("Faults.java", SOURCE))),
            "null\noverflow\n"
        );
    }
}
