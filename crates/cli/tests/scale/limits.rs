//! At a stated limit all is well. Beyond it, the refusal names the limit and costs little.

use std::iter::repeat_with;
use std::process::Command;

use tollfree::job::{Job, Publisher, SlowReader, Space, Subscriber};
use tollfree::mem::{Access, Import, Region, stream};

use crate::child::capped;
use crate::support::TOLLFREE;
use crate::{assert_refused, name, needs_descriptors};

#[test]
fn a_name_has_64_letters() {
    capped(|| {
        let (region, longest) = (Region::new(1, Access::Read).unwrap(), format!("{:x<64}", name("")));
        for length in [65, 640, 1 << 20] {
            assert_refused(region.export(&"x".repeat(length)), "64");
        }
        region.export(&longest).unwrap();
        Import::open(&longest).unwrap();
    });
}

#[test]
fn a_writer_keeps_32768_frames_of_a_gibibyte() {
    capped(|| {
        let writer = |frame_len, depth| Publisher::new(&name("writer"), frame_len, depth, SlowReader::Misses);
        for excess in [1, 10 << 30, usize::MAX / 2] {
            assert_refused(writer((1 << 30) + excess, 1), "1073741824 bytes");
            assert_refused(writer(1, (1 << 15) + excess), "32768 frames");
        }
        let mut largest = writer(1 << 30, 1 << 15).unwrap();
        let mut reader = Subscriber::open(&name("writer")).unwrap();
        largest.loan().unwrap().publish(1 << 30).unwrap();
        assert_eq!(reader.receive().unwrap().len(), 1 << 30);
    });
}

#[test]
#[ignore = "takes 10,000 descriptors"]
fn a_writer_has_1024_readers() {
    if !needs_descriptors(12_000) {
        return;
    }
    capped(|| {
        let mut writer = Publisher::new(&name("crowded"), 8, 4, SlowReader::HoldsBack).unwrap();
        let open = || Subscriber::open(&name("crowded"));
        let mut readers: Vec<_> = repeat_with(|| open().unwrap()).take(1024).collect();
        (0..10).for_each(|_| assert_refused(open(), "too many"));
        writer.loan().unwrap().publish(7).unwrap();
        assert!(readers.iter_mut().all(|reader| reader.receive().unwrap().len() == 7));
    });
}

#[test]
#[ignore = "takes 5,000 descriptors"]
fn a_listener_holds_1024_streams_until_they_are_accepted() {
    if !needs_descriptors(6000) {
        return;
    }
    capped(|| {
        let listener = stream::Listener::bind(&name("backlog")).unwrap();
        let connect = || stream::connect(&name("backlog"));
        let _waiting: Vec<_> = repeat_with(|| connect().unwrap()).take(1024).collect();
        (0..10).for_each(|_| assert_refused(connect(), "too many peers"));
        let _accepted = listener.accept().unwrap();
        connect().unwrap();
    });
}

#[test]
fn notifications_of_importers_that_have_gone_are_kept_beyond_65536() {
    capped(|| {
        let region = Region::new(8, Access::ReadWrite).unwrap();
        region.export(&name("left")).unwrap();
        let (importers, each) = (80, 1000);
        for importer in 0..importers {
            let import = Import::open(&name("left")).unwrap();
            (0..each).for_each(|index| import.notify(0, b"x", importer * each + index).unwrap());
        }
        let mut words: Vec<_> = (0..importers * each).map(|_| region.wait().unwrap().word()).collect();
        words.sort_unstable();
        assert!(words.into_iter().eq(0..importers * each));
    });
}

#[test]
fn a_space_has_256_gibibytes() {
    capped(|| {
        let job = Job::join().unwrap();
        for lens in [&[(256 << 30) + 1][..], &[256 << 30, 1], &[2560 << 30], &[usize::MAX; 2], &[1 << 30; 100_000]] {
            assert_refused(Space::new(&job.all(), lens), "274877906944 bytes");
        }
        let space = Space::new(&job.all(), &[256 << 30]).unwrap();
        assert_eq!(space.part(0).len(), 256 << 30);
        space.close().unwrap();
    });
}

#[test]
#[ignore = "takes 2,000 descriptors"]
fn a_node_has_64_spaces() {
    if !needs_descriptors(4000) {
        return;
    }
    capped(|| {
        let job = Job::join().unwrap();
        let new = || Space::new(&job.all(), &[1]);
        let mut spaces: Vec<_> = repeat_with(|| new().unwrap()).take(64).collect();
        assert_refused(new(), "64 spaces");
        spaces.pop().unwrap().close().unwrap();
        new().unwrap();
    });
}

#[test]
fn a_job_starts_with_1024_nodes() {
    const IS_NODE: &str = "TOLLFREE_NODES";
    if std::env::var_os(IS_NODE).is_some() {
        return capped(|| assert_refused(Job::join(), "1024"));
    }
    for count in ["1025", "10240", "99999999999999999999999"] {
        let mut node = Command::new(std::env::current_exe().unwrap());
        node.args([std::thread::current().name().unwrap(), "--exact"]);
        crate::support::run(node.envs([("TOLLFREE_JOB", &*name("job")), ("TOLLFREE_NODE", "0"), (IS_NODE, count)]));
    }
}

#[test]
fn the_commands_refuse_what_is_too_long_or_too_many() {
    capped(|| {
        let (folder, socket) = (format!("/{}", "x/".repeat(1300)), format!("/{}", "x".repeat(1080)));
        let cases = [
            (&["run", "--rendezvous", &folder, "--", "true"][..], "255 bytes"),
            (&["run", "--only", &socket, "--", "true"], "108 bytes"),
            (&["run", "--max-memory", "99999999999T", "--", "true"], "64 bits"),
            (&["serve", ".", "--threads", "100000"], "10000"),
        ];
        for (arguments, limit) in cases {
            let output = Command::new(TOLLFREE).args(arguments).output().unwrap();
            let complaint = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(125) && complaint.contains(limit), "{}: {complaint}", output.status);
        }
    });
}
