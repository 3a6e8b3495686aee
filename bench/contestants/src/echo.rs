//! Echo servers on one thread, each written in its runtime's usual way. `echo.go` is one more.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use tollfree::{Calls, Group, Pool, Wait};

const BUFFER: usize = 1024;

pub fn serve(who: &str, port: u16) -> Result<()> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    match who {
        "tollfree" => crate::on_fibers(Group::new(), || with_tollfree(address)),
        "thesis" => crate::on_fibers(thesis_layout(), || with_tollfree(address)),
        "tokio" => tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(with_tokio(address)),
        "monoio" => {
            let mut uring = monoio_ring::IoUring::builder();
            uring.setup_single_issuer().setup_coop_taskrun();
            let runtime = monoio::RuntimeBuilder::<monoio::IoUringDriver>::new().uring_builder(uring);
            runtime.with_entries(1024).build()?.block_on(with_monoio(address))
        }
        "may" => with_may(address),
        _ => bail!("unknown contestant: {who}"),
    }
}

/// The pools of the thesis's web server, with its small batches: accepts apart from reads, writes and closes.
fn thesis_layout() -> Group {
    let pool = |workers| Pool::threads(workers).concurrency(1).wait(Wait::some(400, Duration::from_millis(4)));
    Group::new()
        .pool(Calls::ACCEPT, pool(10).wait(Wait::any()))
        .pool(Calls::RECEIVE | Calls::SEND | Calls::CLOSE, pool(40))
}

fn echo(mut stream: impl Read + Write) {
    let mut buffer = [0; BUFFER];
    while let Ok(count @ 1..) = stream.read(&mut buffer) {
        if stream.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
}

fn with_tollfree(address: SocketAddr) -> Result<()> {
    let listener = tollfree::net::TcpListener::bind(address)?;
    println!("listening");
    loop {
        let stream = listener.accept()?.0;
        stream.set_nodelay(true)?;
        tollfree::spawn(move || echo(stream))?;
    }
}

async fn with_tokio(address: SocketAddr) -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(1024)?;
    println!("listening");
    loop {
        let mut stream = listener.accept().await?.0;
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            let mut buffer = [0; BUFFER];
            while let Ok(count @ 1..) = stream.read(&mut buffer).await {
                if stream.write_all(&buffer[..count]).await.is_err() {
                    break;
                }
            }
        });
    }
}

async fn with_monoio(address: SocketAddr) -> Result<()> {
    use monoio::io::{AsyncReadRent, AsyncWriteRentExt};
    let listener = monoio::net::TcpListener::bind(address)?;
    println!("listening");
    loop {
        let mut stream = listener.accept().await?.0;
        stream.set_nodelay(true)?;
        monoio::spawn(async move {
            let mut buffer = Vec::with_capacity(BUFFER);
            while let (Ok(1..), filled) = stream.read(buffer).await {
                let (Ok(_), sent) = stream.write_all(filled).await else { break };
                buffer = sent;
            }
        });
    }
}

fn with_may(address: SocketAddr) -> Result<()> {
    use may::io::WaitIo;
    may::config().set_workers(1);
    let listener = may::net::TcpListener::bind(address)?;
    println!("listening");
    loop {
        let mut stream = listener.accept()?.0;
        stream.set_nodelay(true)?;
        // As in may's own fast servers: after a short read, wait for the next event rather than read again in vain.
        may::go!(move || {
            let mut buffer = [0; BUFFER];
            loop {
                match stream.inner_mut().read(&mut buffer) {
                    Ok(count @ 1..) if stream.write_all(&buffer[..count]).is_ok() => {
                        if count < BUFFER {
                            stream.wait_io();
                        }
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => _ = stream.wait_io(),
                    _ => break,
                }
            }
        });
    }
}
