//! Ruby, whose sockets are non-blocking underneath and wait in `ppoll`.

use crate::echo::assert_promoted_with_itself;
use crate::source;
use crate::support::{launched, needs};

#[test]
fn sockets_are_promoted() {
    if needs(&["ruby"]) {
        assert_promoted_with_itself(|| {
            let mut ruby = launched("ruby");
            ruby.arg(source("echo.rb"));
            ruby
        });
    }
}
