//! Makes the commits that people request in the config repository. `publish.rs` makes a new version of a service, and
//! `stages.rs` adds and removes stages.

mod archive;
mod bundle;
mod commit;
mod content;
mod images;
mod modules;
mod publish;
mod rewire;
mod stages;
mod values;

pub use archive::MAX_ZIP_BYTES;
pub use bundle::Bundle;
pub use content::source_path;
pub use images::Image;
pub use publish::{NO_DELIVERY, Publication, Published};
pub use stages::{Place, StageChange, Updated};
pub use values::Setting;
