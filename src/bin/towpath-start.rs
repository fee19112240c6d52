//! `towpath-start` as `cargo install` and the tests build it.

fn main() -> std::process::ExitCode {
    towpath_start::program::main()
}
