//! Four threads sum a vector. Run it with `cargo run --example threads`.

use allring::{Communicator, Op};

fn main() -> allring::Result<()> {
    let sum = |comm: Communicator| {
        let mut data = [comm.rank() as f32, 1.0];
        comm.all_reduce(&mut data, Op::Sum)?;
        println!("rank {} has {data:?}", comm.rank());
        Ok(())
    };
    let threads: Vec<_> = Communicator::local(4)?
        .into_iter()
        .map(|comm| std::thread::spawn(move || sum(comm)))
        .collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
}
