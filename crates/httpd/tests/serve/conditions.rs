//! Conditional requests.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use tollfree_httpd::Model;

use crate::fixture::Fixture;

const BEFORE: &str = "Sun, 09 Sep 2001 01:46:39 GMT";
const MODIFIED: &str = "Sun, 09 Sep 2001 01:46:40 GMT";

on_every_model!(conditions_are_judged_in_order, a_file_from_before_1970_or_from_the_future_has_a_valid_date,);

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
