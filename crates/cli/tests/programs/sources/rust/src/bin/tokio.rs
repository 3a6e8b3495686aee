//! The echo program on tokio's default runtime, which has a thread for each CPU.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

async fn serve() -> io::Result<()> {
    let listener = TcpListener::bind(echo::address()).await?;
    loop {
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
}

fn main() -> io::Result<()> {
    let runtime = Runtime::new()?;
    if echo::is_server() {
        return runtime.block_on(serve());
    }
    let mut stream = runtime.block_on(TcpStream::connect(echo::address()))?;
    echo::converse(|piece, reply| {
        runtime.block_on(async {
            stream.write_all(piece).await?;
            stream.read_exact(reply).await.map(drop)
        })
    })
}
