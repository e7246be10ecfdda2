//! Connecting by address, with tokio.

mod common;

use std::io::ErrorKind;
use std::time::Duration;

use softib::cm::{Event, Id, Offer, PortSpace};
use softib::verbs::QpType;
use softib::{Access, Error, Listener, Socket};

use crate::common::rig::Rig;
use crate::common::within_time;

#[tokio::test]
async fn a_client_finds_localhost_and_reads_the_listeners_memory() {
    within_time(async {
        let listener = socket().listen("127.0.0.1:0").await.unwrap();
        let region = listener.pd().alloc(5, Access::REMOTE_READ).unwrap();
        region.write(0, b"world").unwrap();

        let client = softib::connect(("localhost", listener.local_addr().port())).await.unwrap();
        assert_eq!(client.read(region.remote(), 5).await.unwrap(), "world");
        let (server, address) = listener.accept().await.unwrap();
        assert_eq!((Some(address), server.local_addr()), (client.local_addr(), client.peer_addr()));
        server.send("hello").await.unwrap();
        assert_eq!(client.recv().await.unwrap().data, "hello");
    })
    .await;
}

#[tokio::test]
async fn the_ends_exchange_private_data_and_agree_on_the_smaller_depth() {
    within_time(async {
        let (mut ours, mut theirs) = (socket(), socket());
        (ours.private_data, theirs.private_data) = (b"knock".into(), b"enter".into());
        theirs.options.max_rd_atomic = 3;
        let listener = theirs.listen("[::1]:0").await.unwrap();
        let client = ours.connect(listener.local_addr()).await.unwrap();
        let (server, _) = listener.accept().await.unwrap();
        assert!(server.private_data().starts_with(b"knock\0"));
        assert!(client.private_data().starts_with(b"enter\0"));
        for end in [client, server] {
            let attributes = end.queue_pair().query().unwrap().attributes;
            assert_eq!((attributes.max_rd_atomic, attributes.max_dest_rd_atomic), (3, 3));
        }
    })
    .await;
}

#[tokio::test]
async fn messages_sent_before_a_drop_arrive_and_then_the_connection_is_closed() {
    within_time(async {
        let listener = socket().listen("127.0.0.1:0").await.unwrap();
        let client = socket().connect(listener.local_addr()).await.unwrap();
        client.send("goodbye").await.unwrap();
        drop(client);
        let (server, _) = listener.accept().await.unwrap();
        assert_eq!(server.recv().await.unwrap().data, "goodbye");
        assert!(matches!(server.recv().await, Err(Error::Closed)));
        assert!(matches!(server.send("hello?").await, Err(Error::Closed)));
    })
    .await;
}

#[tokio::test]
async fn failures_have_the_kinds_that_tcp_gives_them() {
    within_time(async {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr();
        assert_eq!(Listener::bind(address).await.unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        let refused = softib::connect(address).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
        assert!(refused.to_string().contains("nothing listens"), "{refused}");
        Listener::bind(address).await.unwrap();

        let far = socket().connect("203.0.113.1:7471").await.unwrap_err();
        assert_eq!(far.kind(), ErrorKind::NetworkUnreachable);
        let mut wordy = socket();
        wordy.private_data = vec![0; 197];
        assert_eq!(wordy.listen(address).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(wordy.connect(address).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    })
    .await;
}

#[tokio::test]
async fn a_client_that_stalls_its_handshake_holds_up_no_other() {
    within_time(async {
        let listener = socket().listen("127.0.0.1:0").await.unwrap();
        let staller = Id::new(socket().pd.device(), PortSpace::Tcp, QpType::Rc).unwrap();
        staller.resolve(None, listener.local_addr()).unwrap();
        staller.connect(&Offer::default()).unwrap();
        while !matches!(staller.try_event(), Some(Event::Accepted(_))) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let client = socket().connect(listener.local_addr()).await.unwrap();
        assert_eq!(Some(listener.accept().await.unwrap().1), client.local_addr());
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_clients_than_the_backlog_are_all_served() {
    within_time(async {
        let mut settings = socket();
        settings.backlog = 16;
        let (listener, dialer) = (settings.listen("0.0.0.0:0").await.unwrap(), socket());
        let address = ("127.0.0.1", listener.local_addr().port());
        let mut clients = tokio::task::JoinSet::new();
        for number in 0..40u8 {
            let dialer = dialer.clone();
            clients.spawn(async move {
                dialer.connect(address).await.unwrap().send(vec![number]).await.unwrap();
            });
        }
        let mut heard = Vec::new();
        for _ in 0..40 {
            let (server, _) = listener.accept().await.unwrap();
            heard.push(server.recv().await.unwrap().data[0]);
        }
        clients.join_all().await;
        heard.sort_unstable();
        assert!(heard.into_iter().eq(0..40));
    })
    .await;
}

fn socket() -> Socket {
    Socket::new(&Rig::with(|config| config.timeout_scale = 5).pd)
}
