//! What the tests share.

mod browser;
mod forge;
mod host;
mod http;
pub mod objects;
mod run;
mod sandbox;
mod server;
mod settings;
mod site;
mod stand_in;
mod terraform;
mod world;

use std::time::{Duration, Instant};

pub use browser::{Browser, field};
pub use forge::{Forged, WEBHOOK_SECRET};
pub use host::{Host, free_address};
pub use http::{Answer, Http, Request};
pub use objects::*;
pub use run::{Run, run};
pub use sandbox::{Fresh, Gitea, Second, has_node, in_checkout};
pub use server::{Background, Relay};
pub use settings::setting;
pub use site::{Site, TOKEN};
pub use stand_in::StandIn;
pub use terraform::{MODULE, Yard, custom_resource};
pub use towpath_testkit::{corpus, has_program, skip};
pub use world::World;

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    let mut pause = Duration::from_millis(100);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(pause);
        // Most looks start a program, which takes the processor from what is awaited.
        pause = (pause * 3 / 2).min(Duration::from_millis(700));
    }
}
