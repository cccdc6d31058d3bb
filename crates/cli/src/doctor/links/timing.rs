//! Times the link between two ranks. One end announces a length and sends that many bytes, the other
//! acknowledges them, and then they swap roles. The best time counts, since noise only ever adds.

use std::time::{Duration, Instant};

use allring::{Buffers, Call, Communicator, DataType};
use allring_testkit::{Failure, Rng, TestDevice, TestMemory};

use super::measurement::LinkMeasurement;

const TAG: u32 = 0;
const FINISHED: u64 = u64::MAX;
const PINGS: usize = 100;
const REPEATS: usize = 3;
const SIZES: [usize; 6] = [128 << 10, 512 << 10, 2 << 20, 8 << 20, 32 << 20, 64 << 20];
/// Only links between GPUs are fast enough to need more.
const MAX_HOST_BYTES: usize = 8 << 20;
/// Pings stop, and sizes stop growing, at this time. So a slow link takes little longer than a fast one.
const TIME_BUDGET: Duration = Duration::from_millis(20);

pub(super) struct PingPong<'a> {
    comm: &'a Communicator,
    device: &'a TestDevice,
    sent: TestMemory<'a>,
    received: TestMemory<'a>,
}

/// What `rank` sends.
fn payload(rank: usize, bytes: usize) -> Vec<u8> {
    let word = |index| Rng::at(rank as u64, index).to_le_bytes();
    (0..bytes as u64 / 8).map(word).collect::<Vec<_>>().into_flattened()
}

impl<'a> PingPong<'a> {
    pub(super) fn new(comm: &'a Communicator, device: &'a TestDevice) -> Result<Self, Failure> {
        let bytes = device.stream().map_or(MAX_HOST_BYTES, |_| SIZES[SIZES.len() - 1]);
        let (mut sent, received) = (device.allocate(bytes)?, device.allocate(bytes)?);
        sent.write(&payload(comm.rank(), bytes))?;
        Ok(Self { comm, device, sent, received })
    }

    /// The link as this rank sees it, with the bandwidth at which it can send. The peer must call it too.
    pub(super) fn with_peer(&mut self, peer: usize) -> Result<LinkMeasurement, Failure> {
        let ((latency_us, bandwidth), longest) = if self.comm.rank() < peer {
            (self.measure(peer)?, self.echo(peer)?)
        } else {
            let longest = self.echo(peer)?;
            (self.measure(peer)?, longest)
        };
        let (transport, rated_bandwidth) = self.comm.connection(peer)?;
        Ok(LinkMeasurement {
            ranks: [self.comm.rank(), peer],
            transport: transport.into(),
            latency_us,
            bandwidth,
            rated_bandwidth,
            damaged: self.received.read()?[..longest] != payload(peer, longest),
            ..LinkMeasurement::default()
        })
    }

    fn measure(&mut self, peer: usize) -> Result<(f64, f64), Failure> {
        // Lengths travel in host memory, so only a ping with a payload touches a GPU.
        let ping_bytes = self.device.stream().map_or(0, |_| 8);
        // The first message opens the link.
        let mut round_trip = self.time(peer, ping_bytes)?;
        let start = Instant::now();
        for _ in (0..PINGS).take_while(|&ping| ping < REPEATS || start.elapsed() < TIME_BUDGET) {
            round_trip = round_trip.min(self.time(peer, ping_bytes)?);
        }
        let (mut bandwidth, longest) = (0.0, self.sent.bytes());
        for size in SIZES.into_iter().filter(|&size| size <= longest) {
            let best = (0..REPEATS).try_fold(Duration::MAX, |best, _| {
                self.time(peer, size).map(|time| time.min(best))
            })?;
            bandwidth = size as f64 / best.as_secs_f64() / 1e9;
            if best > TIME_BUDGET + 4 * round_trip {
                break;
            }
        }
        self.comm.run(Call::send(&[FINISHED], peer, TAG))?;
        Ok((round_trip.as_secs_f64() * 1e6 / 2.0, bandwidth))
    }

    fn time(&mut self, peer: usize, size: usize) -> Result<Duration, Failure> {
        let start = Instant::now();
        self.comm.run(Call::send(&[size as u64], peer, TAG))?;
        if size > 0 {
            self.comm.run(Call::send(first(self.device, &mut self.sent, size), peer, TAG))?;
            self.device.finish(self.comm)?;
        }
        self.comm.run(Call::receive(&mut [0u64], peer, TAG))?;
        Ok(start.elapsed())
    }

    /// Returns the length of the last payload.
    fn echo(&mut self, peer: usize) -> Result<usize, Failure> {
        let mut last = 0;
        loop {
            let mut size = [0u64];
            self.comm.run(Call::receive(&mut size, peer, TAG))?;
            // `FINISHED` is longer than any buffer.
            if size[0] > self.received.bytes() as u64 {
                return Ok(last);
            }
            last = size[0] as usize;
            if last > 0 {
                let buffers = first(self.device, &mut self.received, last);
                self.comm.run(Call::receive(buffers, peer, TAG))?;
                self.device.finish(self.comm)?;
            }
            self.comm.run(Call::send(&size, peer, TAG))?;
        }
    }
}

fn first<'m>(device: &TestDevice, memory: &'m mut TestMemory<'_>, bytes: usize) -> Buffers<'m> {
    assert!(bytes <= memory.bytes());
    let range = (memory.start(), bytes);
    // SAFETY: the range is in `memory`, and each caller waits for its call.
    unsafe { device.buffers(DataType::U8, range, range) }
}
