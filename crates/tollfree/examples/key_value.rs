//! A key-value service whose reads never involve the server.
//!
//! The server keeps a hash table in a read-only region. Clients write by RPC, and read by fetching slots. Each slot has
//! a version that is odd while the server changes it, so a reader can tell a torn copy and fetch again.
//! `cargo run --example key_value` starts a server and two clients.

use std::env;
use std::io::{Error, Result};
use std::process::{self, Command};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tollfree::mem::{Access, Import, Region};
use tollfree::rpc::{Client, Server};

const SLOTS: usize = 1024;
/// A version, then an entry: the key's length, the value's length, the key and the value.
const SLOT: usize = 256;
type Entry = [u8; SLOT - 8];
/// Tells this program to be a client, and of whom.
const SERVICE: &str = "KEY_VALUE_SERVICE";

#[derive(Serialize, Deserialize)]
enum Order<'a> {
    Put { key: &'a str, value: &'a str },
    Goodbye,
}

/// The offsets at which `key` may lie, in order. The hash is FNV-1a, which every build computes alike.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    (0..SLOTS).map(move |step| (hash as usize + step) % SLOTS * SLOT)
}

/// The key and the value. An empty key marks a free slot.
fn parts([key, value, rest @ ..]: &Entry) -> (&[u8], &[u8]) {
    let (key, rest) = rest.split_at_checked(usize::from(*key)).unwrap_or_default();
    (key, rest.get(..usize::from(*value)).unwrap_or_default())
}

fn put(table: &Region, key: &str, value: &str) -> Result<()> {
    if key.is_empty() || 2 + key.len() + value.len() > size_of::<Entry>() {
        return Err(Error::other("a key must not be empty, and has at most 246 bytes with its value"));
    }
    for slot in probes(key) {
        let mut entry = [0; SLOT - 8];
        table.read(slot + 8, &mut entry)?;
        if [b"", key.as_bytes()].contains(&parts(&entry).0) {
            let version = table.load(slot)?;
            table.store(slot, version + 1)?;
            table
                .write(slot + 8, &[&[key.len() as u8, value.len() as u8], key.as_bytes(), value.as_bytes()].concat())?;
            return table.store(slot, version + 2);
        }
    }
    Err(Error::other("the table is full"))
}

fn fetch_entry(table: &Import, slot: usize) -> Result<Entry> {
    let (mut before, mut entry, mut after) = ([0; 8], [0; SLOT - 8], [0; 8]);
    loop {
        // If the server dies half-way through a change, these fail and the loop ends.
        table.fetch(slot, &mut before)?;
        table.fetch(slot + 8, &mut entry)?;
        table.fetch(slot, &mut after)?;
        if before == after && u64::from_le_bytes(before).is_multiple_of(2) {
            return Ok(entry);
        }
    }
}

fn get(table: &Import, key: &str) -> Result<Option<String>> {
    for slot in probes(key) {
        match parts(&fetch_entry(table, slot)?) {
            ([], _) => break,
            (found, value) if found == key.as_bytes() => return Ok(Some(String::from_utf8_lossy(value).into())),
            _ => {}
        }
    }
    Ok(None)
}

/// Returns how many requests came.
fn serve(server: &Server, table: &Region, mut clients: usize) -> Result<usize> {
    let mut requests = 0;
    while clients > 0 {
        let request = server.receive()?;
        requests += 1;
        let outcome = request.value().and_then(|order| match order {
            Order::Put { key, value } => put(table, key, value),
            Order::Goodbye => {
                clients -= 1;
                Ok(())
            }
        });
        // A reply fails only if its client has gone, which is no reason to stop.
        let _ = match outcome {
            Ok(()) => request.reply_value(&()),
            Err(error) => request.fail(&error.to_string()),
        };
    }
    Ok(requests)
}

fn be_a_client(service: &str) -> Result<()> {
    let (client, table) = (Client::connect(service)?, Import::open(service)?);
    let put = |key: &str, value: &str| client.call_value::<_, ()>(&Order::Put { key, value });
    for number in 0..200 {
        let (key, value) = (format!("{}/{number}", process::id()), format!("value {number}"));
        assert_eq!(get(&table, &key)?, None);
        put(&key, &value)?;
        assert_eq!(get(&table, &key)?, Some(value));

        // Both clients change this one, and neither may ever see a mixture.
        put("shared", &(number % 10).to_string().repeat(200))?;
        for _ in 0..50 {
            let shared = get(&table, "shared")?.unwrap_or_default();
            assert_eq!(shared, shared[..1].repeat(200));
        }
    }
    assert!(put("long", &"x".repeat(300)).is_err());
    client.call_value(&Order::Goodbye)
}

fn main() -> Result<()> {
    if let Ok(service) = env::var(SERVICE) {
        return be_a_client(&service);
    }
    let name = format!("key-value-{}", process::id());
    let (server, table) = (Server::bind(&name)?, Region::new(SLOTS * SLOT, Access::Read)?);
    table.export(&name)?;
    let start = |_| Command::new(env::current_exe()?).env(SERVICE, &name).spawn();
    let clients = (0..2).map(start).collect::<Result<Vec<_>>>()?;
    let deadline = Instant::now() + Duration::from_secs(60);
    let requests = tollfree::with_deadline(deadline, || serve(&server, &table, clients.len()))?;
    for mut client in clients {
        assert!(client.wait()?.success(), "a client failed");
    }
    assert_eq!(requests, 2 * (2 * 200 + 2), "only writes reach the server");
    println!("the server saw {requests} requests, and none of the reads");
    Ok(())
}
