//! RPC inside tokio's event loop: a server, and a client that many tasks share, on one thread. No call here waits.

use std::io::Result;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tollfree::rpc::{Client, Event, Server};

const TASKS: usize = 200;

#[allow(unsafe_code)] // tokio takes the descriptor by its number.
fn watch(fd: BorrowedFd<'_>) -> Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the result borrows the descriptor, so that stays open.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Sends each request back in reverse, until the first client has gone. Returns how many it has answered.
async fn serve(server: Server) -> Result<usize> {
    let (readiness, mut answered) = (watch(server.as_fd())?, 0);
    loop {
        readiness.readable().await?.clear_ready();
        while let Some(event) = server.poll_event()? {
            let Event::Called(request) = event else { return Ok(answered) };
            let reply = Vec::from_iter(request.bytes().iter().rev().copied());
            answered += usize::from(request.reply(&reply).is_ok());
        }
    }
}

struct AsyncClient {
    client: Client,
    /// Tells the tasks to look at their calls again.
    changed: Notify,
}

impl AsyncClient {
    /// Takes in the server's replies, for as long as it is there.
    async fn drive(self: Arc<Self>) -> Result<()> {
        let readiness = watch(self.client.as_fd())?;
        loop {
            readiness.readable().await?.clear_ready();
            let polled = self.client.poll();
            self.changed.notify_waiters();
            polled?;
        }
    }

    async fn call(&self, request: &[u8]) -> Result<Vec<u8>> {
        let mut call = None;
        loop {
            let changed = self.changed.notified();
            if call.is_none() {
                call = self.client.try_start(request)?;
            }
            match call.as_mut().filter(|call| call.is_done()) {
                Some(call) => return call.wait(),
                None => changed.await,
            }
        }
    }
}

/// Makes more calls at once than the ring has room for, and checks each reply.
pub fn main() -> Result<()> {
    let name = format!("tokio-rpc-{}", std::process::id());
    let server = Server::bind(&name)?;
    server.watch_clients();
    let client = Arc::new(AsyncClient { client: Client::connect_when_bound(&name)?, changed: Notify::new() });
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (server, driver) = (tokio::spawn(serve(server)), tokio::spawn(client.clone().drive()));
        let ask = |task| {
            let (client, request) = (client.clone(), format!("{task:>5000}"));
            tokio::spawn(async move {
                Result::Ok(client.call(request.as_bytes()).await?.into_iter().rev().eq(request.bytes()))
            })
        };
        for task in Vec::from_iter((0..TASKS).map(ask)) {
            assert!(task.await??, "a reply is wrong");
        }
        driver.abort();
        let _ = driver.await;
        drop(client);
        assert_eq!(server.await??, TASKS);
        println!("{TASKS} calls were answered, and the server saw its client go");
        Ok(())
    })
}
