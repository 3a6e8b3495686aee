//! An echo by iceoryx2, with both ends polling: `iceoryx2-peer ROLE FOLDER SIZE SECONDS`.
//!
//! The roles are `server` and `client`, by request-response, or `mirror` and `publisher`, which do the same by
//! publish-subscribe.
//!
//! The client copies a message in and the reply out. The server copies straight from the request to the response. The
//! client prints the mean nanoseconds of a round trip, and its message number 0 ends the server.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, error::Error};

use iceoryx2::prelude::PortFactory as _;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::request_response::PortFactory;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Echo = PortFactory<ipc::Service, [u8], (), [u8], ()>;

fn serve(service: &Echo, size: usize) -> Result<()> {
    let server = service.server_builder().initial_max_slice_len(size).max_loaned_responses_per_request(1).create()?;
    println!("serving");
    loop {
        let Some(request) = server.receive()? else { continue };
        request.loan_slice_uninit(size)?.write_from_slice(&request).send()?;
        if request[..8] == [0; 8] {
            // The response must outlive the client's look at it.
            while request.is_connected() {}
            return Ok(());
        }
    }
}

fn call(service: &Echo, size: usize, time: Duration) -> Result<()> {
    let client = service.client_builder().initial_max_slice_len(size).create()?;
    let mut message = vec![1; size];
    report(time, |number| {
        message[..8].copy_from_slice(&number.to_le_bytes());
        let pending = client.loan_slice_uninit(size)?.write_from_slice(&message).send()?;
        loop {
            let Some(response) = pending.receive()? else { continue };
            black_box(&mut message).copy_from_slice(&response);
            return if message[..8] == number.to_le_bytes() { Ok(()) } else { Err("the wrong reply".into()) };
        }
    })
}

fn by_frames(node: &Node<ipc::Service>, is_mirror: bool, size: usize, time: Duration) -> Result<()> {
    let [there, back] = ["there", "back"].map(|name| -> Result<_> {
        let service = node.service_builder(&name.try_into()?).publish_subscribe::<[u8]>();
        Ok(service
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .open_or_create()?)
    });
    let (outgoing, incoming) = if is_mirror { (back?, there?) } else { (there?, back?) };
    let publisher = outgoing.publisher_builder().initial_max_slice_len(size).create()?;
    let (subscriber, mut message) = (incoming.subscriber_builder().create()?, vec![1; size]);
    if is_mirror {
        println!("serving");
        loop {
            let Some(frame) = subscriber.receive()? else { continue };
            if frame[..8] == [0; 8] {
                return Ok(());
            }
            publisher.loan_slice_uninit(size)?.write_from_slice(&frame).send()?;
        }
    }
    report(time, |number| {
        message[..8].copy_from_slice(&number.to_le_bytes());
        publisher.loan_slice_uninit(size)?.write_from_slice(&message).send()?;
        if number == 0 {
            // The last frame must outlive the mirror's look at it.
            while incoming.dynamic_config().number_of_publishers() > 0 {}
            return Ok(());
        }
        loop {
            let Some(frame) = subscriber.receive()? else { continue };
            black_box(&mut message).copy_from_slice(&frame);
            return Ok(());
        }
    })
}

fn report(time: Duration, mut round_trip: impl FnMut(u64) -> Result<()>) -> Result<()> {
    let mut measure = |time| -> Result<f64> {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < time {
            (count + 1..=count + 32).try_for_each(&mut round_trip)?;
            count += 32;
        }
        Ok(start.elapsed().as_nanos() as f64 / count as f64)
    };
    measure(time / 10)?;
    println!("{}", measure(time)?);
    round_trip(0)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [role, folder, size, seconds] = &arguments[..] else { return Err("expected four arguments".into()) };
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(folder.as_bytes())?);
    config.global.prefix = FileName::new(folder.rsplit('/').next().unwrap_or_default().as_bytes())?;
    let node = NodeBuilder::new().config(&config).signal_handling_mode(SignalHandlingMode::Disabled);
    let node = node.create::<ipc::Service>()?;
    if let "mirror" | "publisher" = role.as_str() {
        return by_frames(&node, role == "mirror", size.parse()?, Duration::from_secs_f64(seconds.parse()?));
    }
    // The smallest limits leave it the least to scan.
    let service = node.service_builder(&"echo".try_into()?).request_response::<[u8], [u8]>();
    let service = service.max_clients(1).max_servers(1).max_response_buffer_size(1).max_loaned_requests(1);
    let service = service.max_active_requests_per_client(2).open_or_create()?;
    match role.as_str() {
        "server" => serve(&service, size.parse()?),
        _ => call(&service, size.parse()?, Duration::from_secs_f64(seconds.parse()?)),
    }
}
