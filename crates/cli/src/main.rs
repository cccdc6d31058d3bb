//! The `allring` command.

mod bench;
mod doctor;
mod parse;
mod replace;
mod run;
mod status;
mod stderr;
mod switch;
mod timing;
mod units;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use stderr::print_error;

/// Fast, reproducible collective communication.
#[derive(Parser)]
#[command(name = "allring", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as several ranks on this host
    Run(run::Arguments),
    /// Time a collective, and check its results
    Bench(bench::Arguments),
    /// Show your running jobs on this host, and who is waiting for whom
    Status(status::Arguments),
    /// Check this host, and under a launcher the job's links and collectives
    Doctor(doctor::Arguments),
    /// Sum other jobs' all-reduces on this host
    Switch(switch::Arguments),
    /// Print the variables that replace NCCL or Gloo with allring, for `eval "$(allring env)"`
    ///
    /// With no option, they replace NCCL.
    Env(replace::Arguments),
    /// Be the process that runs a launcher's ranks
    #[command(hide = true)]
    Supervise(run::supervisor::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Status(arguments) => status::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Switch(arguments) => switch::main(&arguments),
        Command::Env(arguments) => replace::main(arguments),
        Command::Supervise(arguments) => run::supervisor::main(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        print_error(error);
        ExitCode::FAILURE
    })
}
