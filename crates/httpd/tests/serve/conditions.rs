//! Conditional requests.

use std::fs::{self, File};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tollfree_httpd::Model;

use crate::fixture::Fixture;

const BEFORE: &str = "Sun, 09 Sep 2001 01:46:39 GMT";
const MODIFIED: &str = "Sun, 09 Sep 2001 01:46:40 GMT";

on_every_model!(
    conditions_are_judged_in_order,
    a_file_from_before_1970_or_from_the_future_has_a_valid_date,
    a_date_that_two_versions_have_had_validates_neither,
    a_date_whose_second_is_not_over_is_weak,
    a_return_to_an_older_date_is_a_modification,
);

fn conditions_are_judged_in_order(model: Model) {
    let server = Fixture::new(model);
    let modified = UNIX_EPOCH + Duration::from_millis(1_000_000_000_500);
    File::open(server.path("page.txt")).unwrap().set_modified(modified).unwrap();
    let mut client = server.connect();
    let first = client.get("/page.txt");
    assert_eq!(first.field("last-modified"), MODIFIED);
    for (fields, status) in [
        ("If-None-Match: TAG", 304),
        ("if-none-match: \"other\", W/TAG", 304),
        ("If-None-Match: \"other\"|If-None-Match: TAG", 304),
        ("If-None-Match: *", 304),
        ("If-None-Match: \"other\"|If-Modified-Since: MODIFIED", 200),
        ("If-Modified-Since: MODIFIED", 304),
        ("If-Modified-Since: Sunday, 09-Sep-01 01:46:41 GMT", 304),
        ("If-Modified-Since: BEFORE", 200),
        ("If-Modified-Since: yesterday", 200),
        ("If-Match: TAG|If-Unmodified-Since: BEFORE", 200),
        ("If-Match: W/TAG", 412),
        ("If-Match: \"other\"|If-None-Match: TAG", 412),
        ("If-Unmodified-Since: MODIFIED", 200),
        ("If-Unmodified-Since: BEFORE", 412),
        ("Range: bytes=0-1|If-None-Match: TAG", 304),
        ("Range: bytes=0-1|If-Range: TAG", 206),
        ("Range: bytes=0-1|If-Range: MODIFIED", 206),
        ("Range: bytes=0-1|If-Range: W/TAG", 200),
        ("Range: bytes=0-1|If-Range: BEFORE", 200),
    ] {
        let fields = fields.replace("TAG", first.field("etag")).replace("MODIFIED", MODIFIED).replace("BEFORE", BEFORE);
        let reply = client.get_with("/page.txt", &fields.split('|').collect::<Vec<_>>());
        assert_eq!(reply.status, status, "{fields}");
        assert!(status == 412 || reply.field("etag") == first.field("etag"));
    }
}

fn a_file_from_before_1970_or_from_the_future_has_a_valid_date(model: Model) {
    let server = Fixture::new(model);
    let century = Duration::from_secs(100 * 365 * 86_400);
    for (name, modified) in [("past", UNIX_EPOCH - century / 4), ("future", UNIX_EPOCH + 2 * century)] {
        File::create(server.path(name)).unwrap().set_modified(modified).unwrap();
    }
    assert_eq!(server.get("/past").field("last-modified"), "Thu, 01 Jan 1970 00:00:00 GMT");
    let future = server.get("/future");
    assert_eq!(future.field("last-modified"), future.field("date"));
}

/// Replaces `large`, which is too large to be kept in memory, so the next request sees the change.
fn publish(server: &Fixture, byte: u8, modified: SystemTime) {
    server.write("new", vec![byte; 200_000]);
    File::open(server.path("new")).unwrap().set_modified(modified).unwrap();
    fs::rename(server.path("new"), server.path("large")).unwrap();
}

fn a_date_that_two_versions_have_had_validates_neither(model: Model) {
    let server = Fixture::new(model);
    let statuses = |validator: &str| {
        let ask = |field| server.connect().get_with("/large", &["Range: bytes=1-", &format!("{field}: {validator}")]);
        ["If-Range", "If-Unmodified-Since", "If-Modified-Since"].map(|field| ask(field).status)
    };
    publish(&server, b'a', UNIX_EPOCH + Duration::from_millis(1_000_000_000_100));
    let old = server.get("/large");
    assert_eq!(statuses(MODIFIED), [206, 206, 304]);
    publish(&server, b'b', UNIX_EPOCH + Duration::from_millis(1_000_000_000_900));
    assert_eq!(statuses(MODIFIED), [200, 412, 206]);
    assert_eq!([&old, &server.get("/large")].map(|reply| statuses(reply.field("etag"))[0]), [200, 206]);
}

/// A date in the future is sent as the present second.
fn a_date_whose_second_is_not_over_is_weak(model: Model) {
    let server = Fixture::new(model);
    publish(&server, b'a', SystemTime::now() + Duration::from_secs(3600));
    let condition = format!("If-Range: {}", server.get("/large").field("last-modified"));
    assert_eq!(server.connect().get_with("/large", &["Range: bytes=1-", &condition]).status, 200);
}

fn a_return_to_an_older_date_is_a_modification(model: Model) {
    let server = Fixture::new(model);
    publish(&server, b'a', UNIX_EPOCH + Duration::from_secs(1_000_000_000));
    let condition = format!("If-Modified-Since: {}", server.get("/large").field("last-modified"));
    publish(&server, b'b', UNIX_EPOCH + Duration::from_secs(999));
    assert_eq!(server.connect().get_with("/large", &[&condition]).status, 200);
}
