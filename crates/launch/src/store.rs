//! The `TCPStore` of torchrun's agent.
//!
//! The store outlives restarted workers, and nothing in their variables tells one attempt from the
//! next on every node. So each rank draws a new number from a counter, and rank 0 writes the id under
//! the numbers drawn so far: an answer is always younger than its question.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use allring_plan::Fault;
use rustix::event::PollFlags;
use socket2::{Domain, Socket, Type};

use crate::patience::{SLICE, rank_0_is_late};
use crate::stream::{Stream, is_ready, unexpected};
use crate::{Id, Offer, Patience};

/// What a client must say first, since PyTorch 2.2.
const MAGIC: u32 = 0x3C85_F7CE;
const STOP_WAITING: u8 = 0;
/// How long one of the host's addresses is tried before the next.
const CONNECT_ATTEMPT: Duration = Duration::from_secs(5);

/// A query is this byte and its fields. Numbers are in the host's byte order, and a string follows
/// its length as a `u64`.
#[derive(Clone, Copy)]
enum Query {
    Validate = 0,
    Set = 1,
    Get = 3,
    Add = 4,
    Wait = 6,
}

pub(crate) fn give(
    host: &str,
    port: u16,
    round: u64,
    &id: &Id,
    patience: &Patience<'_>,
) -> Result<Offer, Fault> {
    let mut store = Store::connect(host, port, patience)?;
    let mut answered = 0;
    let mut answer = move |patience: &Patience<'_>| {
        let drawn = store.add(&counter_key(round), 0, patience)?;
        while answered < drawn {
            patience.check(&store.call("SET"))?;
            answered += 1;
            store.set(&answer_key(round, answered), &id, patience)?;
        }
        Ok(())
    };
    answer(patience)?;
    Offer::serve(answer)
}

pub(crate) fn take(
    host: &str,
    port: u16,
    round: u64,
    patience: &Patience<'_>,
) -> Result<Id, Fault> {
    let mut store = Store::connect(host, port, patience)?;
    let key = answer_key(round, store.add(&counter_key(round), 1, patience)?);
    store.wait(&key, patience).map_err(rank_0_is_late)?;
    store.get(&key, patience)
}

fn counter_key(round: u64) -> String {
    format!("/allring/{round}/drawn")
}

fn answer_key(round: u64, number: i64) -> String {
    format!("/allring/{round}/id/{number}")
}

struct Store {
    stream: Stream,
    name: String,
}

impl Store {
    fn connect(host: &str, port: u16, patience: &Patience<'_>) -> Result<Self, Fault> {
        let name = format!("torchrun's store at {host}:{port}");
        let failed = |error| Fault::system(format!("connecting to {name}"), error);
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(failed)?;
        let mut addresses: Vec<_> = addresses.collect();
        let mut last_error = io::ErrorKind::AddrNotAvailable.into();
        while !addresses.is_empty() {
            let address = addresses.remove(0);
            match dial(address, &name, patience)? {
                Ok(socket) => {
                    let store = Self { stream: Stream::new(socket), name };
                    store.ask(Query::Validate, &[&MAGIC.to_ne_bytes()], &store.name, patience)?;
                    return Ok(store);
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => addresses.push(address),
                Err(error) => last_error = error,
            }
        }
        Err(failed(last_error))
    }

    fn call(&self, what: &str) -> String {
        format!("{what} in {}", self.name)
    }

    fn ask(
        &self,
        query: Query,
        fields: &[&[u8]],
        call: &str,
        patience: &Patience<'_>,
    ) -> Result<(), Fault> {
        self.stream.write(&[vec![query as u8], fields.concat()].concat(), call, patience)
    }

    fn add(&mut self, key: &str, amount: i64, patience: &Patience<'_>) -> Result<i64, Fault> {
        let call = self.call("ADD");
        self.ask(Query::Add, &[&string(key.as_bytes()), &amount.to_ne_bytes()], &call, patience)?;
        self.stream.read(&call, patience).map(i64::from_ne_bytes)
    }

    fn set(&self, key: &str, id: &Id, patience: &Patience<'_>) -> Result<(), Fault> {
        self.ask(Query::Set, &[&string(key.as_bytes()), &string(id)], &self.call("SET"), patience)
    }

    fn wait(&mut self, key: &str, patience: &Patience<'_>) -> Result<(), Fault> {
        let call = self.call("rank 0's id (WAIT)");
        self.ask(Query::Wait, &[&1u64.to_ne_bytes(), &string(key.as_bytes())], &call, patience)?;
        match self.stream.read(&call, patience)? {
            [STOP_WAITING] => Ok(()),
            [code] => Err(unexpected(&call, format_args!("code {code}"))),
        }
    }

    fn get(&mut self, key: &str, patience: &Patience<'_>) -> Result<Id, Fault> {
        let call = self.call("GET");
        self.ask(Query::Get, &[&string(key.as_bytes())], &call, patience)?;
        match u64::from_ne_bytes(self.stream.read(&call, patience)?) {
            length if length == size_of::<Id>() as u64 => self.stream.read(&call, patience),
            length => Err(unexpected(&call, format_args!("{length} bytes instead of an id"))),
        }
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn dial(
    address: SocketAddr,
    name: &str,
    patience: &Patience<'_>,
) -> Result<io::Result<Socket>, Fault> {
    let begin = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    };
    let (socket, start) = match begin() {
        Ok(socket) => (socket, Instant::now()),
        Err(error) => return Ok(Err(error)),
    };
    while !is_ready(&socket, PollFlags::OUT, SLICE) {
        patience.check(name)?;
        if start.elapsed() > CONNECT_ATTEMPT {
            return Ok(Err(io::ErrorKind::TimedOut.into()));
        }
    }
    Ok(socket.take_error().and_then(|error| error.map_or(Ok(socket), Err)))
}
