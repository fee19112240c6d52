//! Measures Towpath beside its peers. `scripts/bench` installs the programs and runs this.

mod api;
mod board;
mod delivery;
mod floor;
mod growth;
mod harness;
mod pools;
mod reconciling;
mod repository;
mod review;
mod serving;
mod start;
mod table;
mod workflows;

use std::path::Path;

use harness::Bench;
use table::Table;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const NAMESPACE: &str = "fleet-dev";
const PARTS: [&str; 11] =
    ["kubectl", "helm", "serve", "services", "past", "delivery", "pools", "workflows", "review", "board", "start"];

fn sorted(values: impl Iterator<Item = Result<f64>>) -> Result<Vec<f64>> {
    let mut values = values.collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values)
}

fn measure(part: &str, services: usize, table: &mut Table) -> Result<()> {
    match part {
        "kubectl" => reconciling::beside_kubectl(services, table),
        "helm" => reconciling::beside_helm(table),
        "serve" => serving::measure(services, table),
        "services" => growth::services(services, table),
        "past" => growth::past(table),
        "delivery" => delivery::measure(&Bench::new(100)?, table),
        "pools" => pools::measure(&Bench::new(0)?, table),
        "workflows" => workflows::measure(&Bench::new(100)?, table),
        "review" => review::measure(&Bench::new(services)?, table),
        "board" => board::measure(&Bench::new(10 * services)?, table),
        "start" => start::measure(Path::new(env!("CARGO_BIN_EXE_towpath")), table),
        _ => Err(format!("there is no such part; the parts are {}", PARTS.join(", ")).into()),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let services = arguments.iter().find_map(|argument| argument.parse().ok()).unwrap_or(1000);
    let named: Vec<&str> = arguments.iter().map(String::as_str).filter(|part| part.parse::<usize>().is_err()).collect();
    let mut table = Table::default();
    let mut failed = Vec::new();
    for part in if named.is_empty() { &PARTS[..] } else { &named } {
        if let Err(error) = measure(part, services, &mut table) {
            eprintln!("bench: {part}: {error}");
            failed.push(*part);
        }
    }
    println!("\n{services} services, {} cores", std::thread::available_parallelism()?);
    table.print();
    if failed.is_empty() { Ok(()) } else { Err(format!("not measured: {}", failed.join(", ")).into()) }
}
