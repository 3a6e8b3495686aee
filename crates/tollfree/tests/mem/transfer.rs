//! Send and fetch.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use tollfree::mem::{Access, Import, stream};
use tollfree::rpc::{Client, Server};

use crate::support::*;

#[test]
fn every_size_and_alignment_arrives_and_touches_nothing_else() {
    let (region, import) = pair(200_000);
    let mut model = vec![0; 200_000];
    let sizes = (0..70).chain([4095, 4096, 65_535, 65_536, 65_537, 131_072, 199_000]);
    for (seed, (len, offset)) in sizes.flat_map(|len| [0, 1, 8, 999].map(|offset| (len, offset))).enumerate() {
        let (bytes, mut fetched) = (pattern(seed as u64, len), vec![0; len]);
        import.send(offset, &bytes).unwrap();
        model[offset..offset + len].copy_from_slice(&bytes);
        assert!(contents(&region) == model, "{len} bytes at {offset}");
        import.fetch(offset, &mut fetched).unwrap();
        assert!(fetched == bytes);
    }
}

#[test]
fn a_range_out_of_bounds_is_refused_whole() {
    let (region, import) = pair(100);
    for offset in [97, 100, 101, usize::MAX - 2, usize::MAX] {
        let words = format!("4 bytes at offset {offset} are out of bounds: there are 100");
        fails(import.send(offset, &[1; 4]), ErrorKind::InvalidInput, &words);
        fails(import.notify(offset, &[1; 4], 0), ErrorKind::InvalidInput, &words);
        fails(import.fetch(offset, &mut [0; 4]), ErrorKind::InvalidInput, &words);
        fails(region.write(offset, &[1; 4]), ErrorKind::InvalidInput, &words);
        fails(region.read(offset, &mut [0; 4]), ErrorKind::InvalidInput, &words);
    }
    fails(region.load(96), ErrorKind::InvalidInput, "out of bounds");
    fails(region.store(4, 1), ErrorKind::InvalidInput, "no multiple of 8");
    import.send(100, &[]).unwrap();
    assert_eq!((contents(&region), region.poll().unwrap()), (vec![0; 100], None));
}

#[test]
fn a_completion_gives_the_outcome_and_the_buffer() {
    let (region, import) = pair(8);
    let (mut first, mut second) = (import.start_send(0, *b"aaaa"), import.start_notify(2, b"bb".to_vec(), 6));
    let (mut fetch, mut beyond) = (import.start_fetch(0, vec![9; 5]), import.start_send(7, *b"cc"));
    fetch.wait().unwrap();
    assert_eq!(fetch.into_buffer(), b"aabb\0");
    assert!(first.is_done() && first.wait().is_ok() && second.wait().is_ok());
    assert_eq!(region.poll().unwrap().map(|notification| (notification.range(), notification.word())), Some((2..4, 6)));
    (0..2).for_each(|_| fails(beyond.wait(), ErrorKind::InvalidInput, "out of bounds"));
    assert_eq!(&beyond.into_buffer(), b"cc");
}

#[test]
fn sends_become_visible_in_order_and_words_are_never_torn() {
    const ROUNDS: u64 = 50_000;
    const SPREAD: u64 = 0x0001_0000_0001;
    const BLOCK: usize = 4096;
    let sender = role(|name| {
        let import = Import::open(name).unwrap();
        for round in 1..=ROUNDS {
            import.send(64, &round.to_be_bytes().repeat(BLOCK / 8)).unwrap();
            import.send(0, &(round * SPREAD).to_le_bytes()).unwrap();
        }
    });
    let (_dog, (region, name)) = (watchdog(), exported(64 + BLOCK, Access::ReadWrite));
    let (sender, mut seen) = (sender.start(&name), 0);
    while seen < ROUNDS {
        let word = region.load(0).unwrap();
        assert!(word % SPREAD == 0 && word / SPREAD >= seen);
        seen = word / SPREAD;
        assert!([64, 56 + BLOCK].iter().all(|&offset| region.load(offset).unwrap().swap_bytes() >= seen));
    }
    sender.finish();
}

#[test]
fn a_fetch_never_overtakes_a_send() {
    const ROUNDS: usize = 20_000;
    let (_dog, (_region, import)) = (watchdog(), pair(256 * ROUNDS));
    let (arrived, import) = (&AtomicUsize::new(0), &import);
    // In each round, each side raises its own flag and fetches the other's.
    let side = move |own: usize| {
        let round = |round| {
            let mut flag = [0; 8];
            arrived.fetch_add(1, SeqCst);
            while (0..1000).all(|_| arrived.load(SeqCst) < 2 * (round + 1)) {
                thread::yield_now();
            }
            import
                .send(256 * round + own, &[1; 8])
                .and_then(|()| import.fetch(256 * round + 128 - own, &mut flag))
                .unwrap();
            flag != [0; 8]
        };
        (0..ROUNDS).map(round).collect::<Vec<_>>()
    };
    let [one, other] =
        thread::scope(|scope| [0, 128].map(|own| scope.spawn(move || side(own))).map(|side| side.join().unwrap()));
    assert!(one.iter().zip(other).all(|(&one, other)| one || other));
}

#[test]
fn threads_share_an_import() {
    let (region, import) = pair(4 * 50_000);
    thread::scope(|scope| {
        for index in 0..4 {
            let import = import.clone();
            scope.spawn(move || import.send(index * 50_000, &pattern(index as u64, 50_000)).unwrap());
        }
    });
    assert!(contents(&region) == (0..4).flat_map(|seed| pattern(seed, 50_000)).collect::<Vec<_>>());
}

/// From here on, the process is killed if this thread makes any system call but the one that ends it.
fn forbid_system_calls() {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 0, 1, libc::SYS_exit_group as u32),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_KILL_PROCESS),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn no_transfer_makes_a_system_call() {
    let alone = role(|name| {
        let ((region, import), (destination, _imported)) = (pair(100_000), pair(100_000));
        let (server, listener) = (Server::bind(name).unwrap(), stream::Listener::bind(name).unwrap());
        let (client, (_, mut writer)) = (Client::connect(name).unwrap(), stream::connect(name).unwrap());
        let (mut reader, mut bytes) = (listener.accept().unwrap().0, pattern(1, 100_000));
        let mut everything = || {
            import.send(0, &bytes).unwrap();
            import.fetch(0, &mut bytes).unwrap();
            import.start_send(0, [1; 8]).wait().unwrap();
            let mut redirect = region.redirect(0..100_000, &destination, 0).unwrap();
            import.notify(0, &bytes, 1).unwrap();
            assert_eq!(region.wait().unwrap().range(), redirect.finish().unwrap());
            writer.reserve(9).unwrap().commit(9).unwrap();
            reader.peek(9).unwrap().consume(9).unwrap();
            let mut call = client.start_value("ping").unwrap();
            server.receive().unwrap().reply(b"pong").unwrap();
            assert_eq!(call.wait().unwrap(), b"pong");
        };
        // The first round grows the heap and seeds the keys, and the acceptors' threads must be done with their locks.
        everything();
        let_others_sleep();
        forbid_system_calls();
        (0..500).for_each(|_| everything());
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(0) }
    });
    let _dog = watchdog();
    alone.start(&name()).finish();
}
