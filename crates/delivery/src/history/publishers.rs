//! Stores who published a version through the server. Unlike a tag's author, that person was authenticated.

use serde::{Deserialize, Serialize};

use super::History;
use towpath_core::problem::Result;

const KIND: &str = "publisher";

#[derive(Serialize, Deserialize)]
pub struct Publisher {
    /// The commit that they published. A tag that is made again for another commit is not theirs.
    pub commit: String,
    /// The names and addresses that they go by.
    pub names: Vec<String>,
}

impl History {
    pub async fn publisher(&self, tag: &str) -> Result<Option<Publisher>> {
        self.fact(KIND, tag).await
    }

    pub async fn set_publisher(&self, tag: &str, publisher: &Publisher) -> Result<()> {
        self.set_fact(KIND, tag, Some(publisher)).await
    }
}
