//! The types that every other crate shares: errors, Kubernetes objects and their identities, hashes, the masking of
//! secrets, and YAML. It does no I/O.
//!
//! Start with `problem.rs`, which has the one error type, and then read `object.rs`.

pub mod backoff;
pub mod digest;
pub mod object;
pub mod pod;
pub mod problem;
pub mod redact;
pub mod signing;
pub mod sources;
pub mod wording;
pub mod yaml;
