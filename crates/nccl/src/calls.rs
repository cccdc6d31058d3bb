//! Collectives, sends and receives, and groups.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use allring::{Buffers, Call, DataType, Op};
use allring_plan::Keyword;

use crate::communicators::{Handle, Member, find, index};
use crate::status::{Failure, guard};

/// NCCL's types are the first of ours, in the same order.
const NCCL_TYPES: usize = 12;

#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<(Arc<Member>, Call<'static>)>,
    spoilt: bool,
}

impl Group {
    fn spoil_if(&mut self, refused: bool) {
        self.spoilt |= refused && self.depth > 0;
    }
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> c_int {
    guard(|| {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> c_int {
    guard(|| match GROUP.take() {
        Group { depth: 0, .. } => Err(Failure::usage("ncclGroupEnd has no ncclGroupStart")),
        Group { depth: 1, spoilt: true, .. } => {
            Err(Failure::argument("a call in the group was refused"))
        }
        Group { depth: 1, calls, .. } => {
            let (members, calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
            Ok(allring::group(members.iter().map(|member| &member.comm).zip(calls)).map(drop)?)
        }
        inner => {
            GROUP.set(Group { depth: inner.depth - 1, ..inner });
            Ok(())
        }
    })
}

fn op(code: c_int) -> Result<Op, Failure> {
    let known = [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg];
    known
        .get(index("operator", code)?)
        .copied()
        .ok_or_else(|| Failure::argument(format!("there is no operator {code}")))
}

/// The arguments that every call has.
struct Arguments {
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: c_int,
    handle: Handle,
    stream: *mut c_void,
}

/// Makes a call, or adds it to the open group. `parts` says how many counts the input and the output hold,
/// given this rank and the size.
unsafe fn submit(
    arguments: Arguments,
    parts: impl FnOnce(c_int, usize) -> [usize; 2],
    describe: impl FnOnce(Buffers<'static>) -> Result<Call<'static>, Failure>,
) -> c_int {
    let Arguments { input, output, count, data_type, handle, stream } = arguments;
    let code = guard(|| {
        let member = find(handle)?;
        let data_type = DataType::ALL[..NCCL_TYPES]
            .get(index("type", data_type)?)
            .ok_or_else(|| Failure::argument("unknown type"))?;
        let [input_len, output_len] = parts(member.comm.rank() as c_int, member.comm.size())
            .map(|parts| count.saturating_mul(parts));
        let (input, output) = (
            if input_len == 0 { std::ptr::null() } else { input },
            if output_len == 0 { std::ptr::null_mut() } else { output },
        );
        // SAFETY: the C caller vouches for the buffers and the stream.
        let call = describe(unsafe {
            Buffers::cuda(*data_type, input, input_len, output, output_len, stream)
        })?;
        match GROUP.with_borrow(|group| group.depth) {
            0 => drop(member.comm.run(call)?),
            _ => GROUP.with_borrow_mut(|group| group.calls.push((member, call))),
        }
        Ok(())
    });
    let _ = GROUP.try_with(|group| group.borrow_mut().spoil_if(code != 0));
    code
}

/// Each line is a function: its buffers, which of them are input and output, its arguments after the type,
/// and the two closures of [`submit`].
macro_rules! calls {
    ($($name:ident($($buffer:ident),* => $input:expr, $output:expr; $($extra:ident),*) $parts:expr => $describe:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($buffer: *mut c_void,)* count: usize, data_type: c_int, $($extra: c_int,)* handle: Handle, stream: *mut c_void) -> c_int {
            // SAFETY: the conditions are the same.
            unsafe { submit(Arguments { input: $input, output: $output, count, data_type, handle, stream }, $parts, $describe) }
        }
    )*};
}

calls! {
    ncclAllReduce(from, to => from, to; code) |_, _| [1, 1] => |b| Ok(Call::all_reduce(b, op(code)?));
    ncclBroadcast(from, to => from, to; root) |rank, _| [usize::from(rank == root), 1] => |b| Ok(Call::broadcast(b, index("root", root)?));
    ncclBcast(data => data, data; root) |_, _| [1, 1] => |b| Ok(Call::broadcast(b, index("root", root)?));
    ncclReduce(from, to => from, to; code, root) |rank, _| [1, usize::from(rank == root)] => |b| Ok(Call::reduce(b, op(code)?, index("root", root)?));
    ncclAllGather(from, to => from, to;) |_, size| [1, size] => |b| Ok(Call::all_gather(b));
    ncclReduceScatter(from, to => from, to; code) |_, size| [size, 1] => |b| Ok(Call::reduce_scatter(b, op(code)?));
    ncclAlltoAll(from, to => from, to;) |_, size| [size, size] => |b| Ok(Call::all_to_all(b));
    ncclSend(data => data, data; peer) |_, _| [1, 0] => |b| Ok(Call::send(b, index("peer", peer)?, 0));
    ncclRecv(data => data, data; peer) |_, _| [0, 1] => |b| Ok(Call::receive(b, index("peer", peer)?, 0));
}
