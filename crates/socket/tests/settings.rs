//! What people type in the `TOLLFREE_*` variables means what they expect, or is refused with the fix.

use std::ffi::CStr;

use proptest::collection::vec;
use proptest::prelude::*;
use tollfree_socket::settings::{
    EXCEPT, Invalid, Listener, MAX_MEMORY, ONLY, PROMOTE_AFTER, SPIN, Settings, parse_address, parse_count, parse_size,
};

fn read<'a>(variables: &[(&CStr, &'a str)]) -> Result<Settings<'a>, Invalid<'a>> {
    Settings::from_variables(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.as_bytes()))
}

fn only(list: &str) -> Settings<'_> {
    read(&[(ONLY, list)]).unwrap()
}

fn tcp(address: &str) -> Listener<'static> {
    Listener::Tcp(address.parse().unwrap())
}

#[test]
fn unset_and_empty_variables_give_the_defaults() {
    let settings = read(&[]).unwrap();
    assert_eq!((settings.promote_after, settings.max_memory, settings.spin), (None, 1 << 30, true));
    assert!(settings.allows(tcp("127.0.0.1:80")) && settings.allows(Listener::Unnamed));
    assert_eq!(read(&[ONLY, EXCEPT, SPIN, PROMOTE_AFTER, MAX_MEMORY].map(|name| (name, ""))), Ok(Settings::DEFAULT));
}

#[test]
fn each_variable_sets_its_field() {
    let settings = read(&[(PROMOTE_AFTER, " 16\r\n"), (MAX_MEMORY, "2M"), (SPIN, "Off")]).unwrap();
    assert_eq!((settings.promote_after, settings.max_memory, settings.spin), (Some(16), 2 << 20, false));
}

#[test]
fn a_refusal_names_the_variable_the_value_and_the_fix() {
    let refusal = read(&[(SPIN, "never")]).unwrap_err().to_string();
    assert_eq!(refusal, "invalid value 'never' for TOLLFREE_SPIN: write auto or off");
}

#[test]
fn sizes_are_powers_of_1024_however_they_are_spelled() {
    for text in
        ["512M", "512m", "512MB", "512mb", "512Mi", "512MiB", " 512 MiB ", "0.5G", ".5g", "524288k", "536870912"]
    {
        assert_eq!(parse_size(text.as_bytes()), Ok(512 << 20), "{text}");
    }
    for (text, bytes) in [("0", 0), ("7 bytes", 7), ("1 GB", 1 << 30), ("1.25K", 1280), ("2\u{a0}T", 2 << 40)] {
        assert_eq!(parse_size(text.as_bytes()), Ok(bytes), "{text}");
    }
}

#[test]
fn doubtful_sizes_are_refused_with_their_cause() {
    for (cause, texts) in [
        ("ambiguous", &["1,5G", "1,024M", "1.024M", "1.2.3M"][..]),
        ("64 bits", &["16777216T", "18446744073709551616"]),
        ("a number and a unit", &["", "M", ".G", "-1", "1.5", "1e9", "1G512M", "1 024M", "50%", "1Gbit"]),
    ] {
        for text in texts {
            assert!(parse_size(text.as_bytes()).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

#[test]
fn a_count_is_a_whole_number_that_fits() {
    assert_eq!((parse_count(b"0"), parse_count(b"4294967295")), (Ok(0), Ok(u32::MAX)));
    for text in ["4294967296", "-1", "1.000", "1,000", "1k"] {
        assert!(parse_count(text.as_bytes()).is_err(), "{text}");
    }
}

#[test]
fn a_port_or_a_wildcard_matches_any_ip() {
    for list in ["6379", ":6379", "*:6379", "0.0.0.0:6379", "[::]:6379", "80, 6379 ,"] {
        assert!(only(list).allows(tcp("10.0.0.1:6379")) && only(list).allows(tcp("[::1]:6379")), "{list}");
        assert!(!only(list).allows(tcp("127.0.0.1:6380")), "{list}");
    }
    assert!(only("127.0.0.1:80").allows(tcp("0.0.0.0:80")));
}

#[test]
fn an_ip_matches_itself_and_its_mapped_form() {
    for list in ["127.0.0.1:80", "[::ffff:127.0.0.1]:80", "localhost:80"] {
        assert!(only(list).allows(tcp("127.0.0.1:80")) && only(list).allows(tcp("[::ffff:127.0.0.1]:80")), "{list}");
        assert!(!only(list).allows(tcp("127.0.0.2:80")), "{list}");
        assert_eq!(only(list).allows(tcp("[::1]:80")), list == "localhost:80");
    }
}

#[test]
fn except_wins() {
    let settings = read(&[(ONLY, "80,81"), (EXCEPT, "127.0.0.1:81")]).unwrap();
    let allowed = ["127.0.0.1:80", "127.0.0.1:81", "127.0.0.2:81"].map(|address| settings.allows(tcp(address)));
    assert_eq!(allowed, [true, false, true]);
}

#[test]
fn a_socketpair_is_allowed_unless_there_is_an_only_list() {
    assert!(read(&[(EXCEPT, "80")]).unwrap().allows(Listener::Unnamed));
    assert!(!only("80").allows(Listener::Unnamed));
}

#[test]
fn unix_names_match_as_they_were_bound() {
    let settings = only(r"/run//a\,b.sock,./here.sock,@bus");
    for listener in [Listener::Path(b"/run/a,b.sock\0"), Listener::Path(b"here.sock"), Listener::Abstract(b"bus\0\0")] {
        assert!(settings.allows(listener), "{listener:?}");
    }
    for path in ["/run", "/run/a", "/run/a,b.sock/c", "/here.sock", "bus", "@bus"] {
        assert!(!settings.allows(Listener::Path(path.as_bytes())), "{path}");
    }
}

#[test]
fn an_address_that_could_never_match_is_refused() {
    let long = "/x".repeat(55);
    for text in
        ["0", "65536", "127.0.0.1", "::1", "::1:80", "db:5432", "a.sock", "tcp://[::1]:80", "unix:/a", "@", &long]
    {
        assert!(parse_address(text.as_bytes()).is_err(), "{text}");
        assert!(read(&[(EXCEPT, text)]).is_err(), "{text}");
    }
}

proptest! {
    #[test]
    fn any_path_survives_a_list(tail in vec(prop_oneof![Just(b','), Just(b'\\'), Just(b' '), 1..=u8::MAX], 0..108)) {
        let path = [b"/", &tail[..]].concat();
        let list: Vec<u8> = parse_address(&path).unwrap().chain(*b",80").collect();
        let settings = Settings::from_variables(|name| (name == ONLY).then_some(&list[..])).unwrap();
        prop_assert!(settings.allows(Listener::Path(&path)) && settings.allows(tcp("127.0.0.1:80")));
        let longer = [&path[..], b"x"].concat();
        prop_assert!(!settings.allows(Listener::Path(&longer)));
    }

    #[test]
    fn any_value_is_read_or_refused_in_one_line(value in r"[0-9.,:/@\\\[\] \nkTiBé]{0,24}") {
        for name in [ONLY, SPIN, PROMOTE_AFTER, MAX_MEMORY] {
            let refusal = read(&[(name, &value)]).err().map(|invalid| invalid.to_string());
            prop_assert!(refusal.is_none_or(|line| line.contains(name.to_str().unwrap()) && !line.contains('\n')));
        }
    }
}
