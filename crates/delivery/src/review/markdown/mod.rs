//! A review as a comment: a summary that is always there, and as much detail as fits.

mod details;
mod summary;
pub mod text;

use self::summary::Room;
use super::Review;

/// Kept free for the note on what was left out.
const FOOTER: usize = 200;

/// From the most that a summary could list to the least. Whatever it leaves unnamed, it still counts.
const ROOMS: [Room; 7] = [
    Room { ordinary: 60, vital: usize::MAX },
    Room { ordinary: 10, vital: usize::MAX },
    Room { ordinary: 10, vital: 500 },
    Room { ordinary: 10, vital: 100 },
    Room { ordinary: 3, vital: 20 },
    Room { ordinary: 1, vital: 3 },
    Room { ordinary: 0, vital: 0 },
];

/// At most `limit` bytes.
pub fn render(review: &Review, limit: usize) -> String {
    let limit = limit.saturating_sub(FOOTER);
    let mut summaries = ROOMS.iter().map(|room| summary::render(review, *room));
    let mut text = summaries.find(|summary| summary.len() <= limit).unwrap_or_else(|| summary::headline(review));
    let (details, is_whole) = details::render(review, limit.saturating_sub(text.len()));
    text += &details;
    if !is_whole {
        text += "\nSome detail is left out to fit a comment. `towpath plan --base` prints all of it.\n";
    }
    text
}
