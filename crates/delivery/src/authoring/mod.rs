//! Changes that people ask for in the config repository: a new version of a service, and stages that come and go.

mod archive;
mod bundle;
mod content;
mod images;
mod landing;
mod modules;
mod publish;
mod rewire;
mod stages;
mod values;

pub use archive::LARGEST_ZIP;
pub use bundle::Bundle;
pub use content::source_path;
pub use images::Image;
pub use publish::{NO_DELIVERY, Publication, Published};
pub use stages::{Place, StageChange, Updated};
pub use values::Setting;
