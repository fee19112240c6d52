//! Writes a review as a Markdown comment. The summary is always there, followed by as many diffs as fit.

mod details;
mod summary;
pub mod text;

use self::summary::ListLimits;
use super::Review;

/// These bytes are kept free for the note that something was left out.
const FOOTER_BYTES: usize = 200;

/// The limits to try in turn, until the summary fits. A summary still counts the items that it does not name.
const LIST_LIMITS: [ListLimits; 7] = [
    ListLimits { ordinary: 60, important: usize::MAX },
    ListLimits { ordinary: 10, important: usize::MAX },
    ListLimits { ordinary: 10, important: 500 },
    ListLimits { ordinary: 10, important: 100 },
    ListLimits { ordinary: 3, important: 20 },
    ListLimits { ordinary: 1, important: 3 },
    ListLimits { ordinary: 0, important: 0 },
];

/// Returns the comment's text, in at most `limit` bytes.
pub fn render(review: &Review, limit: usize) -> String {
    let limit = limit.saturating_sub(FOOTER_BYTES);
    let mut summaries = LIST_LIMITS.iter().map(|limits| summary::render(review, *limits));
    let mut text = summaries.find(|summary| summary.len() <= limit).unwrap_or_else(|| summary::headline(review));
    let (details, is_whole) = details::render(review, limit.saturating_sub(text.len()));
    text += &details;
    if !is_whole {
        text += "\nSome detail is left out to fit a comment. `towpath plan --base` prints all of it.\n";
    }
    text
}
