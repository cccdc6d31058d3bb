//! Times and checks one size.

use std::time::{Duration, Instant};

use allring::{Algorithm, Communicator, DataType, Op};
use allring_testkit::{
    Case, CheckedCall, Collective, Data, Failure, Keyword, Operator, Reduction, Rng, TestDevice,
    count_wrong,
};

use super::arguments::{Arguments, operator_name, type_name};
use super::report::{BenchRow, Timing};
use crate::timing::{CallTimer, bus_factor, checkable_data, shared_rng};

/// About how many buffers of the largest size a rank holds while it checks.
pub(super) const COPIES: usize = 7;

const BATCHES: usize = 7;
/// A batch is doubled until it lasts this long.
const BATCH_TIME: Duration = Duration::from_micros(7500);
/// Just after init, ranks often share a core, until the kernel sees that they are busy.
const WARM_UP_TIME: Duration = Duration::from_millis(300);

pub(super) struct Bench<'a> {
    comm: &'a Communicator,
    device: &'a TestDevice,
    arguments: &'a Arguments,
    timer: CallTimer<'a>,
    data: Data,
    rng: Rng,
}

impl<'a> Bench<'a> {
    pub(super) fn new(
        comm: &'a Communicator,
        device: &'a TestDevice,
        arguments: &'a Arguments,
    ) -> Result<Self, Failure> {
        let Arguments { graph, rewrite, .. } = *arguments;
        let (timer, rng) = (CallTimer { comm, device, graph, rewrite }, shared_rng(comm)?);
        let (start, mut warmed_up) = (Instant::now(), [u8::from(arguments.iters.is_some())]);
        while warmed_up == [0] {
            warmed_up = [u8::from(start.elapsed() >= WARM_UP_TIME)];
            comm.all_reduce(&mut warmed_up, Op::Max)?;
        }
        Ok(Self { comm, device, arguments, timer, data: checkable_data()?, rng })
    }

    pub(super) fn measure(
        &mut self,
        data_type: DataType,
        operator: Operator,
        size: usize,
    ) -> Result<BenchRow, Failure> {
        let (collective, ranks) = (self.arguments.collective(), self.comm.size());
        let reduction = Reduction { data_type, operator, ranks, data: self.data };
        let mut case =
            Case { reduction, root: self.arguments.root, ..Case::new(collective, ranks, 0, 0) };
        let parts = if case.has_parts() { ranks } else { 1 };
        case.count = size / data_type.size() / parts;
        let size = case.count * parts * data_type.size();

        let (out_of_place, algorithm) = self.time_and_check(case, size)?;
        let in_place = collective.pattern() != Collective::AllToAll;
        let in_place =
            in_place.then(|| self.time_and_check(Case { in_place, ..case }, size)).transpose()?;
        Ok(BenchRow {
            size,
            count: case.count,
            r#type: type_name(data_type),
            redop: collective.reduces().then_some(operator_name(operator)),
            root: collective.has_root().then_some(case.root),
            algorithm: algorithm.map(Algorithm::name),
            out_of_place,
            in_place: in_place.map(|measured| measured.0),
        })
    }

    fn time_and_check(
        &mut self,
        case: Case,
        size: usize,
    ) -> Result<(Timing, Option<Algorithm>), Failure> {
        let mut checked_call = CheckedCall::unchecked(case, self.comm.rank(), self.device)?;
        self.timer.batch(&mut checked_call, self.arguments.warmup)?;
        let seconds = match self.arguments.iters {
            Some(calls) => self.timer.batch(&mut checked_call, calls)? / f64::from(calls),
            None => self.median_time(&mut checked_call)?,
        };
        let algorithm = self.comm.run(checked_call.call())?.algorithm;
        self.device.finish(self.comm)?;

        // Checked on other data than was timed, so that a stale result cannot pass.
        drop(checked_call);
        let mut wrong = [0u64];
        for _ in 0..self.arguments.check {
            let case = Case { seed: self.rng.bits(), ..case };
            let run = |call: &mut CheckedCall<'_>| self.timer.batch(call, 1).map(drop);
            wrong[0] += count_wrong(case, self.comm, self.device, run)? as u64;
        }
        self.comm.all_reduce(&mut wrong, Op::Sum)?;
        let algbw = size as f64 / seconds / 1e9;
        let busbw = algbw * bus_factor(case.collective, self.comm.size());
        let wrong = (self.arguments.check > 0).then_some(wrong[0]);
        Ok((Timing { time_us: seconds * 1e6, algbw, busbw, wrong }, algorithm))
    }

    fn median_time(&self, checked_call: &mut CheckedCall<'_>) -> Result<f64, Failure> {
        let mut calls = 1;
        while self.timer.batch(checked_call, calls)? < BATCH_TIME.as_secs_f64() {
            calls *= 2;
        }
        let mut times = (0..BATCHES)
            .map(|_| self.timer.batch(checked_call, calls))
            .collect::<Result<Vec<_>, _>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[BATCHES / 2] / f64::from(calls))
    }
}
