//! Range requests.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tollfree_httpd::Model;

use crate::fixture::{Fixture, pattern};

on_every_model!(
    a_range_gives_its_bytes,
    a_range_past_the_end_is_refused_and_a_senseless_one_ignored,
    several_ranges_come_as_parts,
    a_range_reaches_past_four_gibibytes,
);

fn a_range_gives_its_bytes(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    for (range, place, body) in [
        ("0-0", "0-0", "0"),
        ("2-4", "2-4", "234"),
        ("7-", "7-9", "789"),
        ("-2", "8-9", "89"),
        ("-99", "0-9", "0123456789"),
        ("8-99999999999999999999999", "8-9", "89"),
        ("50-60, 1-2", "1-2", "12"),
    ] {
        let reply = client.get_with("/page.txt", &[&format!("Range: bytes={range}")]);
        assert_eq!((reply.summary(), reply.field("content-range")), ((206, body), &*format!("bytes {place}/10")));
    }
}

fn a_range_past_the_end_is_refused_and_a_senseless_one_ignored(model: Model) {
    let server = Fixture::new(model);
    let mut client = server.connect();
    for range in ["bytes=10-", "bytes=-0", "bytes=20-30,40-"] {
        let reply = client.get_with("/page.txt", &[&format!("Range: {range}")]);
        assert_eq!((reply.status, reply.field("content-range")), (416, "bytes */10"), "{range}");
    }
    let too_many = format!("bytes={}", "20-,".repeat(17));
    for range in ["bytes=5-2", "bytes=", "bytes=-", "bytes=+1-2", "lines=1-2", "bytes=0-,0-", &too_many] {
        assert_eq!(
            client.get_with("/page.txt", &[&format!("Range: {range}")]).summary(),
            (200, "0123456789"),
            "{range}"
        );
    }
}

fn several_ranges_come_as_parts(model: Model) {
    let reply = Fixture::new(model).connect().get_with("/page.txt", &["Range: bytes=0-1,-3"]);
    let boundary = reply.field("content-type").strip_prefix("multipart/byteranges; boundary=").unwrap();
    let part = |place, body| {
        format!(
            "\r\n--{boundary}\r\nContent-Type: text/plain; charset=utf-8\r\n\
             Content-Range: bytes {place}/10\r\n\r\n{body}"
        )
    };
    assert_eq!(reply.summary(), (206, &*format!("{}{}\r\n--{boundary}--\r\n", part("0-1", "01"), part("7-9", "789"))));
}

fn a_range_reaches_past_four_gibibytes(model: Model) {
    let server = Fixture::new(model);
    let (offset, content) = (5_u64 << 30, pattern(400_000));
    File::create(server.path("sparse")).unwrap().write_all_at(&content, offset).unwrap();
    let reply = server.connect().get_with("/sparse", &[&format!("Range: bytes={}-", offset + 3)]);
    assert!(reply.status == 206 && reply.body == content[3..]);
}
