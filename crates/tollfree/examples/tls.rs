//! rustls, unchanged, over fibers: one thread serves a hundred TLS connections, and is their client too.
//!
//! `rustls::StreamOwned` asks only for `Read + Write`, and a handshake that waits simply parks its fiber.

#![allow(unsafe_code)] // `Group::run`.

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use tollfree::Group;
use tollfree::net::{TcpListener, TcpStream};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CONNECTIONS: usize = 100;

/// A server with a self-signed certificate, and a client that trusts it.
fn configure() -> Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let (certificate, key) = (identity.cert.der().clone(), identity.signing_key.serialize_der().try_into()?);
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds far faster than the default provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let server = server.with_no_client_auth().with_single_cert(vec![certificate], key)?;
    let client = client.with_root_certificates(roots).with_no_client_auth();
    Ok((server.into(), client.into()))
}

fn answer(config: Arc<ServerConfig>, socket: TcpStream) -> Result<()> {
    let mut tls = StreamOwned::new(ServerConnection::new(config)?, socket);
    let mut line = String::new();
    BufReader::new(&mut tls).read_line(&mut line)?;
    tls.write_all(line.to_uppercase().as_bytes())?;
    tls.conn.send_close_notify();
    Ok(tls.flush()?)
}

fn ask(config: Arc<ClientConfig>, server: SocketAddr, line: &str) -> Result<String> {
    let mut tls =
        StreamOwned::new(ClientConnection::new(config, "localhost".try_into()?)?, TcpStream::connect(server)?);
    tls.write_all(line.as_bytes())?;
    let mut reply = String::new();
    tls.read_to_string(&mut reply)?;
    Ok(reply)
}

fn converse() -> Result<()> {
    let (server, client) = configure()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let mut fibers = Vec::new();
    for number in 0..CONNECTIONS {
        let client = client.clone();
        fibers.push(tollfree::spawn(move || {
            assert_eq!(ask(client, address, &format!("hello {number}\n"))?, format!("HELLO {number}\n"));
            Ok(())
        })?);
    }
    for socket in listener.incoming().take(CONNECTIONS) {
        let (server, socket) = (server.clone(), socket?);
        fibers.push(tollfree::spawn(move || answer(server, socket))?);
    }
    fibers.into_iter().try_for_each(|fiber| fiber.join().map_err(|_| "a fiber panicked")?)
}

fn main() -> Result<()> {
    let group = Group::new();
    let counters = group.counters();
    // SAFETY: neither this program nor rustls keeps a reference in a thread-local.
    unsafe { group.run(|_| converse()) }?.into_iter().collect::<Result<()>>()?;
    println!("{CONNECTIONS} TLS conversations took {} calls in {} crossings", counters.calls(), counters.crossings());
    Ok(())
}

#[test]
fn every_conversation_is_answered() -> Result<()> {
    main()
}
