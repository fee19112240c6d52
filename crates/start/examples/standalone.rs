//! `towpath-start` as it goes into the image: built alone, without the dependencies of `towpath`.
//!
//! It is an example and not a binary, because `cargo install --git URL` refuses a repository in which two packages have
//! binaries.

fn main() -> std::process::ExitCode {
    towpath_start::program::main()
}
