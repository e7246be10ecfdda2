//! What a user's test can do, with nothing but this crate.

use std::rc::Rc;
use std::time::Duration;

use softib_sim::{Access, Error, Immediate, Simulation, Status};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn every_operation_survives_a_bad_link() -> Result<(), Error> {
    let sim = Simulation::new(1);
    let (a, b) = sim.pair()?;
    sim.set_faults("drop=5%,duplicate=5%,reorder=5%")?;
    let data: Vec<u8> = (0..100_000).map(|n| (n % 251) as u8).collect();
    let region = b.alloc(data.len(), Access::LOCAL_WRITE | Access::REMOTE)?;
    let remote = region.remote();
    sim.run(async {
        a.send_with_immediate(data.clone(), Immediate(1)).await?;
        a.write_with_immediate(remote, data.clone(), Immediate(2)).await?;
        let (sent, written) = (b.recv().await?, b.recv().await?);
        assert!(sent.data == data && written.data.is_empty());
        assert_eq!([sent.immediate, written.immediate], [1, 2].map(|n| Some(Immediate(n))));
        assert!(a.read(remote, data.len()).await? == data);

        a.atomic_write(remote, 40).await?;
        assert_eq!(a.fetch_add(remote, 2).await?, 40);
        assert_eq!(a.compare_swap(remote, 42, 7).await?, 42);
        region.write(8, b"local")?;
        a.write(remote.offset(13), "remote").await?;
        assert_eq!(a.read(remote, 19).await?, [&7u64.to_ne_bytes()[..], b"localremote"].concat());
        Ok(())
    })?;
    assert_ne!(sim.counters(a.host()).retransmitted_packets, 0);
    Ok(())
}

#[test]
fn the_same_seed_gives_the_same_packets() -> Result<(), Error> {
    let packets = |seed| {
        let sim = Simulation::new(seed);
        let (a, _b) = sim.pair()?;
        sim.set_faults("drop=10%")?;
        sim.start_capture();
        sim.run(a.send(vec![0; 50_000])).map(|()| sim.capture())
    };
    assert!(packets(1)? == packets(1)? && packets(1)? != packets(2)?);
    Ok(())
}

#[test]
fn a_peer_that_is_cut_off_or_dropped_breaks_the_connection_after_eight_attempts() {
    for is_dropped in [false, true] {
        let sim = Simulation::new(1);
        let (a, b) = sim.pair().unwrap();
        if is_dropped {
            drop(b)
        } else {
            sim.set_host_faults(b.host(), "drop").unwrap()
        }
        assert!(matches!(sim.run(a.send("?")), Err(Error::Failed(Status::RetryExceeded))));
        assert_eq!(sim.clock().now().as_millis(), 536);
        assert!(matches!(sim.run(a.send("?")), Err(Error::Closed)));
        for _ in 0..20 {
            assert!(matches!(sim.run(a.recv()), Err(Error::Closed)));
        }
    }
}

#[test]
fn a_run_that_cannot_end_says_why() -> Result<(), Error> {
    let mut sim = Simulation::new(1);
    sim.set_time_limit(SECOND);
    let (a, b) = sim.pair()?;
    assert!(matches!(sim.run(b.recv()), Err(Error::Deadlock(Duration::ZERO))));
    let unread = sim.run(async {
        for _ in 0..17 {
            a.send("unread").await?;
        }
        Ok(())
    });
    assert!(matches!(unread, Err(Error::TimedOut(SECOND))));
    // The send that was given up goes on.
    (0..17).try_for_each(|_| sim.run(b.recv()).map(drop))
}

#[test]
fn tasks_sleep_and_time_out_in_virtual_time() -> Result<(), Error> {
    let sim = Simulation::new(1);
    let ((a, b), clock) = (sim.pair()?, sim.clock());
    let (a, later) = (Rc::new(a), sim.clock());
    sim.run(async {
        let a = a.clone();
        sim.spawn(async move {
            later.sleep(30 * SECOND).await;
            a.send("late").await
        });
        assert!(matches!(clock.timeout(SECOND, b.recv()).await, Err(Error::TimedOut(SECOND))));
        assert_eq!(clock.now(), SECOND);
        assert_eq!(clock.timeout(100 * SECOND, b.recv()).await?.data, b"late");
        Ok(())
    })?;
    // The timeout that was not needed has left no timer behind.
    assert!(matches!(sim.run(b.recv()), Err(Error::Deadlock(at)) if at.as_secs() == 30));
    Ok(())
}

#[test]
fn mistakes_are_errors() -> Result<(), Error> {
    let sim = Simulation::new(1);
    assert!(matches!(sim.set_faults("dorp"), Err(Error::Fault(_))));
    let (a, b) = sim.pair()?;
    let region = b.alloc(8, Access::REMOTE_READ)?;
    assert!(matches!(region.write(4, &[0; 8]), Err(Error::OutsideRegion)));
    assert!(matches!(sim.run(a.read(region.remote(), usize::MAX)), Err(Error::TooLong { .. })));
    assert!(matches!(b.alloc(8, Access::REMOTE_WRITE), Err(Error::Refused(_))));
    assert!(matches!(b.alloc(usize::MAX, Access::REMOTE), Err(Error::TooLong { .. })));
    let denied = sim.run(a.write(region.remote(), "no"));
    assert!(matches!(denied, Err(Error::Failed(Status::RemoteAccess))));
    Ok(())
}
