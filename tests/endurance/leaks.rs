//! Long use leaves no memory, descriptor or thread behind.

use softib::verbs::AckTimeout;
use softib::{Listener, Socket};

use crate::common::{descriptors, eventually, threads};
use crate::process::{alone, heap};
use crate::rig::*;

const ROUNDS: u32 = 10_000;

#[test]
fn ten_thousand_rounds_of_connect_transfer_and_destroy() {
    alone(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(socket(14).listen("127.0.0.1:0")).unwrap();
        // A long timeout means a long time-wait, so these grow the tables beyond any later need.
        runtime.block_on(rounds(&listener, 2000, 19));
        let before = (heap(), descriptors(), threads());
        runtime.block_on(rounds(&listener, ROUNDS, 14));
        eventually(|| match (heap(), descriptors(), threads()) {
            after if after.0 <= before.0 && after.1 <= before.1 && after.2 <= before.2 => Ok(()),
            after => Err(format!("{before:?} became {after:?}")),
        });
    });
}

/// Connects by address, moves data both ways and hangs up, with a new client device now and then.
async fn rounds(listener: &Listener, count: u32, timeout: u8) {
    let mut dialler = socket(timeout);
    for round in 0..count {
        if round % 20 == 0 {
            dialler = socket(timeout);
        }
        let (client, (server, _)) =
            tokio::try_join!(dialler.connect(listener.local_addr()), listener.accept()).unwrap();
        let region = listener.pd().alloc(5000, ALL).unwrap();
        client.send(vec![round as u8; 5000]).await.unwrap();
        region.write(0, &server.recv().await.unwrap().data).unwrap();
        assert!(client.read(region.remote(), 5000).await.unwrap() == vec![round as u8; 5000]);
    }
    // Lets the last connections' tasks end.
    tokio::task::yield_now().await;
}

fn socket(timeout: u8) -> Socket {
    let mut socket = Socket::new(&Rig::with(|config| config.timeout_scale = 1).pd);
    (socket.queues.max_message, socket.queues.receives) = (8192, 2);
    socket.options.timeout = AckTimeout::truncate(timeout);
    socket
}
