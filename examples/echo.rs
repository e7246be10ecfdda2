//! An echo server and its client, which find each other by address and port.
//!
//!     cargo run --example echo -- serve 0.0.0.0:7471
//!     cargo run --example echo -- localhost:7471 hello world

use std::io;

use softib::Listener;

#[tokio::main]
async fn main() -> io::Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode, address] if mode == "serve" => serve(address).await,
        [address, words @ ..] if !words.is_empty() => call(address, words).await,
        _ => {
            eprintln!("usage: echo serve ADDRESS:PORT\n       echo ADDRESS:PORT WORD...");
            std::process::exit(2)
        }
    }
}

async fn serve(address: &str) -> io::Result<()> {
    let listener = Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let (connection, client) = listener.accept().await?;
        tokio::spawn(async move {
            while let Ok(message) = connection.recv().await
                && connection.send(message.data).await.is_ok()
            {}
            println!("{client} has left");
        });
    }
}

async fn call(address: &str, words: &[String]) -> io::Result<()> {
    let connection = softib::connect(address).await?;
    for word in words {
        connection.send(word.clone()).await?;
        println!("{:?}", connection.recv().await?.data);
    }
    Ok(())
}
