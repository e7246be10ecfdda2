//! Two devices, one connection, a SEND and a READ.

use softib::{Access, Connection, Device};

#[tokio::main]
async fn main() -> softib::Result<()> {
    let (here, there) = (Device::open()?.alloc_pd()?, Device::open()?.alloc_pd()?);
    let (client, server) = (Connection::new(&here)?, Connection::new(&there)?);
    client.connect(server.endpoint())?;
    server.connect(client.endpoint())?;

    client.send("hello").await?;
    println!("the server received {:?}", server.recv().await?.data);

    let region = there.alloc(5, Access::REMOTE_READ)?;
    region.write(0, b"world")?;
    println!("the client read {:?}", client.read(region.remote(), 5).await?);
    Ok(())
}
