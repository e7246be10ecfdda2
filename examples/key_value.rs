//! A key-value store whose readers never disturb the server.
//!
//! The server keeps a hash table in a memory region. A PUT is a message, but a GET is one-sided
//! READs of the table. A READ can meet a slot while it changes, so each slot has a checksum.

use std::hash::{DefaultHasher, Hasher};

use anyhow::{Context, Result, bail, ensure};
use softib::verbs::MemoryRegion;
use softib::{Access, Connection, Device, Key, Remote};

const SLOTS: u64 = 256;
/// A slot is a checksum, the lengths of the key and the value, and then both. An empty one is zero.
const SLOT_LEN: usize = 128;
const HEADER_LEN: usize = 10;
const TORN_READS: usize = 100;

#[tokio::main]
async fn main() -> Result<()> {
    let (here, there) = (Device::open()?.alloc_pd()?, Device::open()?.alloc_pd()?);
    let (client, server) = (Connection::new(&here)?, Connection::new(&there)?);
    client.connect(server.endpoint())?;
    server.connect(client.endpoint())?;
    tokio::spawn(serve(server, there.alloc(SLOTS as usize * SLOT_LEN, Access::REMOTE_READ)?));

    let store = Client::new(client).await?;
    for (key, value) in [("port", "4791"), ("transport", "UC"), ("transport", "RC")] {
        store.put(key, value).await?;
    }
    for key in ["port", "transport", "lid"] {
        println!("{key} = {:?}", store.get(key).await?);
    }
    Ok(())
}

/// Announces the table, and then stores each slot that it is sent.
async fn serve(connection: Connection, table: MemoryRegion) -> Result<()> {
    connection.send(table.key().0.to_be_bytes().to_vec()).await?;
    loop {
        let slot = connection.recv().await?.data;
        let reply = store(&table, &slot).err().map(|error| error.to_string());
        connection.send(reply.unwrap_or_default()).await?;
    }
}

fn store(table: &MemoryRegion, slot: &[u8]) -> Result<()> {
    let Slot::Entry { key, .. } = Slot::parse(slot) else { bail!("a malformed entry") };
    for offset in probe(key) {
        let mut held = [0; SLOT_LEN];
        table.read(offset, &mut held)?;
        if !matches!(Slot::parse(&held), Slot::Entry { key: other, .. } if other != key) {
            return Ok(table.write(offset, slot)?);
        }
    }
    bail!("the table is full")
}

struct Client {
    connection: Connection,
    table: Remote,
}

impl Client {
    async fn new(connection: Connection) -> Result<Self> {
        let rkey = connection.recv().await?.data[..].try_into().context("a malformed greeting")?;
        Ok(Self { connection, table: Remote { addr: 0, rkey: Key(u32::from_be_bytes(rkey)) } })
    }

    async fn put(&self, key: &str, value: &str) -> Result<()> {
        self.connection.send(Slot::emit(key.as_bytes(), value.as_bytes())?).await?;
        let error = self.connection.recv().await?.data;
        ensure!(error.is_empty(), "the server says: {}", String::from_utf8_lossy(&error));
        Ok(())
    }

    async fn get(&self, wanted: &str) -> Result<Option<String>> {
        'slots: for offset in probe(wanted.as_bytes()) {
            for _ in 0..TORN_READS {
                match Slot::parse(&self.connection.read(self.table.offset(offset), SLOT_LEN).await?)
                {
                    Slot::Empty => return Ok(None),
                    Slot::Entry { key, value } if key == wanted.as_bytes() => {
                        return Ok(Some(String::from_utf8(value.to_vec())?));
                    }
                    Slot::Entry { .. } => continue 'slots,
                    Slot::Torn => {}
                }
            }
            bail!("the slot at {offset} stays corrupt");
        }
        Ok(None)
    }
}

enum Slot<'a> {
    Empty,
    Entry { key: &'a [u8], value: &'a [u8] },
    Torn,
}

impl<'a> Slot<'a> {
    fn parse(bytes: &'a [u8]) -> Self {
        match bytes.split_first_chunk() {
            _ if bytes == [0; SLOT_LEN] => Self::Empty,
            Some((&sum, body @ [key_len, value_len, rest @ ..]))
                if bytes.len() == SLOT_LEN && u64::from_be_bytes(sum) == hash(body) =>
            {
                let entry = rest.split_at_checked((*key_len).into()).and_then(|(key, rest)| {
                    Some(Self::Entry { key, value: rest.get(..(*value_len).into())? })
                });
                entry.unwrap_or(Self::Torn)
            }
            _ => Self::Torn,
        }
    }

    fn emit(key: &[u8], value: &[u8]) -> Result<Vec<u8>> {
        ensure!(HEADER_LEN + key.len() + value.len() <= SLOT_LEN, "the entry does not fit a slot");
        let mut body = [&[key.len() as u8, value.len() as u8], key, value].concat();
        body.resize(SLOT_LEN - 8, 0);
        Ok([&hash(&body).to_be_bytes()[..], &body].concat())
    }
}

/// The offsets of the slots that `key` may be in, likeliest first.
fn probe(key: &[u8]) -> impl Iterator<Item = u64> + use<> {
    let home = hash(key) % SLOTS;
    (0..SLOTS).map(move |step| (home + step) % SLOTS * SLOT_LEN as u64)
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}
