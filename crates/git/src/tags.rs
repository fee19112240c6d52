//! What a snapshot knows of its tags.

use git2::Oid;

use super::Snapshot;
use towpath_core::problem::Result;

pub struct Tag {
    pub commit: String,
    /// This is the tagger, or for a lightweight tag the commit's author.
    pub maker: String,
    pub maker_email: String,
    /// The message is empty for a lightweight tag.
    pub message: String,
}

impl Snapshot {
    pub fn tags_starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let from = self.store.tags.range(prefix.to_owned()..);
        from.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }

    pub(super) fn tag_id(&self, tag: &str) -> Option<Oid> {
        self.store.tags.get(tag).copied()
    }

    /// Returns whether both snapshots have the same tag, and judge it by the same signers.
    pub fn shares_tag(&self, other: &Self, tag: &str) -> bool {
        self.tag_id(tag).is_some_and(|id| other.tag_id(tag) == Some(id)) && self.store.policy == other.store.policy
    }

    /// Reads an annotated or a lightweight tag.
    pub fn tag(&self, name: &str) -> Result<Option<Tag>> {
        let (Some(id), Some(objects)) = (self.tag_id(name), self.objects()) else { return Ok(None) };
        let object = objects.repository.find_object(id, None)?;
        let commit = object.peel_to_commit()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let maker = object.as_tag().and_then(|tag| tag.tagger()).unwrap_or_else(|| commit.author());
        let message = object.as_tag().and_then(|tag| tag.message_bytes()).map(text).unwrap_or_default();
        Ok(Some(Tag {
            commit: commit.id().to_string(),
            maker: text(maker.name_bytes()),
            maker_email: text(maker.email_bytes()),
            message,
        }))
    }

    pub fn tagged_commit(&self, tag: &str) -> Result<Option<String>> {
        Ok(self.tag(tag)?.map(|tag| tag.commit))
    }
}
