//! TCP proxies on one thread: the example as it is shipped, and the same in tokio's usual way.

#[path = "../../../crates/tollfree/examples/proxy.rs"]
#[allow(dead_code)] // Its `main`.
mod example;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use tokio::net::{TcpSocket, TcpStream};

pub fn serve(who: &str, ports: [u16; 2]) -> Result<()> {
    let [listen, upstream] = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    match who {
        "tollfree" => Ok(example::run(&listen.to_string(), &upstream.to_string())?),
        "tokio" => {
            tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(with_tokio(listen, upstream))
        }
        _ => bail!("unknown contestant: {who}"),
    }
}

async fn with_tokio(listen: SocketAddr, upstream: SocketAddr) -> Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(listen)?;
    let listener = socket.listen(1024)?;
    println!("listening");
    loop {
        let mut client = listener.accept().await?.0;
        tokio::spawn(async move {
            let mut server = TcpStream::connect(upstream).await?;
            for stream in [&client, &server] {
                stream.set_nodelay(true)?;
                rustix::net::sockopt::set_socket_keepalive(stream, true)?;
            }
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
