//! Reads a pull request's comments, and maintains the one comment that Towpath writes there.

use super::{Review, Trust, markdown, permission};
use towpath_core::problem::Result;
use towpath_forge::{Comment, Forge, MAX_FORGE_TEXT_BYTES, Pull};

/// This separates the server's status text from the plan. Untrusted text in the status is kept on one line, so it
/// cannot forge the separator.
const SEPARATOR: &str = "\n<!-- plan -->\n";
pub const MAX_STATUS_BYTES: usize = 6000;

pub struct Thread {
    number: u64,
    /// The comment's first line, which tells it from the comments of other projects and of other scopes of this
    /// project.
    marker: String,
    /// The cached comments. This is `None` until they have been read, and after a write that may not have arrived.
    comments: Option<Vec<Comment>>,
    /// The id and the body of Towpath's own comment.
    own: Option<(u64, String)>,
}

impl Thread {
    pub fn new(number: u64, key: &str) -> Self {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', " ");
        Self { number, marker: format!("<!-- towpath {} -->\n", key.trim()), comments: None, own: None }
    }

    pub fn plan_text(review: &Review) -> String {
        markdown::render(review, MAX_FORGE_TEXT_BYTES - MAX_STATUS_BYTES - 500)
    }

    pub fn forget_comments(&mut self) {
        self.comments = None;
    }

    async fn read(&mut self, forge: &Forge) -> Result<&[Comment]> {
        if self.comments.is_none() {
            let comments = forge.comments(self.number).await?;
            self.own = None;
            // Anyone can write the marker, so the author counts too.
            for comment in comments.iter().filter(|comment| comment.body.starts_with(self.marker.trim_end())) {
                if self.own.is_none() && forge.is_me(&comment.author).await? {
                    self.own = Some((comment.id, comment.body.replace("\r\n", "\n")));
                }
            }
            self.comments = Some(comments);
        }
        Ok(self.comments.as_deref().unwrap_or_default())
    }

    /// Reads the comments to find out how far the pull request's head commit is trusted.
    pub async fn trust_in(&mut self, forge: &Forge, pull: &Pull) -> Result<Trust> {
        let comments = self.read(forge).await?;
        if permission::is_head_allowed(forge, pull, comments).await? {
            return Ok(Trust::Allowed);
        }
        Ok(Trust::by_default(pull))
    }

    /// Creates or edits Towpath's comment, unless it has this text already. If `plan` is `None`, the comment keeps its
    /// plan.
    pub async fn post(&mut self, forge: &Forge, status_text: &str, plan: Option<&str>) -> Result<()> {
        self.read(forge).await?;
        let posted = self.own.as_ref().and_then(|(_, body)| Some(body.split_once(SEPARATOR)?.1));
        let body = format!("{}{status_text}{SEPARATOR}{}", self.marker, plan.or(posted).unwrap_or(""));
        if self.own.as_ref().is_some_and(|(_, posted)| posted.trim_end() == body.trim_end()) {
            return Ok(());
        }
        let comments = self.comments.take();
        let id = match &self.own {
            Some((id, _)) if forge.edit_comment(self.number, *id, &body).await? => *id,
            _ => forge.add_comment(self.number, &body).await?,
        };
        self.own = Some((id, body));
        self.comments = comments;
        Ok(())
    }
}
