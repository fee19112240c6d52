//! The one comment that Towpath keeps on a pull request, and what people say to it there.

use super::{Review, Trust, markdown, permission};
use towpath_core::problem::Result;
use towpath_forge::{Comment, Forge, LONGEST_TEXT, Pull};

/// Between a server's news and the plan. Outside text in the news is kept on one line, so it cannot forge this.
const SEPARATOR: &str = "\n<!-- plan -->\n";
pub const LONGEST_NEWS: usize = 6000;

pub struct Thread {
    number: u64,
    /// It tells this comment from those of other projects, and of other parts of this one.
    marker: String,
    /// `None` until the comments have been read, and after a write that may or may not have arrived.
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
        markdown::render(review, LONGEST_TEXT - LONGEST_NEWS - 500)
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

    /// With no `plan`, the one that the comment has stays. It writes nothing if nothing differs.
    pub async fn post(&mut self, forge: &Forge, news: &str, plan: Option<&str>) -> Result<()> {
        self.read(forge).await?;
        let posted = self.own.as_ref().and_then(|(_, body)| Some(body.split_once(SEPARATOR)?.1));
        let body = format!("{}{news}{SEPARATOR}{}", self.marker, plan.or(posted).unwrap_or(""));
        if self.own.as_ref().is_some_and(|(_, posted)| posted.trim_end() == body.trim_end()) {
            return Ok(());
        }
        let comments = self.comments.take();
        let id = match &self.own {
            Some((id, _)) if forge.edit_comment(self.number, *id, &body).await? => *id,
            _ => forge.add_comment(self.number, &body).await?,
        };
        (self.own, self.comments) = (Some((id, body)), comments);
        Ok(())
    }
}
