//! How many requests a server gets at once: half as many after it pushes back, and slowly more while it keeps up.

use std::sync::Mutex;

use tokio::sync::{Semaphore, SemaphorePermit};

use towpath_io::threads::lock;

const MAX_AT_ONCE: usize = 32;

pub struct Pace {
    places: Semaphore,
    window: Mutex<Window>,
}

struct Window {
    size: usize,
    /// Places that were taken when the size fell, and that go as they come back.
    excess: usize,
    answered: usize,
    /// Requests that were sent together are refused together, which is one signal.
    generation: u64,
}

/// One request's place.
pub struct Turn<'a> {
    pace: &'a Pace,
    place: Option<SemaphorePermit<'a>>,
    generation: u64,
}

impl Default for Pace {
    fn default() -> Self {
        let window = Window { size: MAX_AT_ONCE, excess: 0, answered: 0, generation: 0 };
        Self { places: Semaphore::new(MAX_AT_ONCE), window: Mutex::new(window) }
    }
}

impl Pace {
    pub async fn turn(&self) -> Turn<'_> {
        let place = self.places.acquire().await.ok();
        Turn { pace: self, place, generation: lock(&self.window).generation }
    }
}

impl Turn<'_> {
    pub fn was_answered(&self) {
        let mut window = lock(&self.pace.window);
        window.answered += 1;
        if window.answered >= window.size && window.size < MAX_AT_ONCE && window.excess == 0 {
            (window.size, window.answered) = (window.size + 1, 0);
            self.pace.places.add_permits(1);
        }
    }

    pub fn was_pushed_back(&mut self) {
        let mut window = lock(&self.pace.window);
        if self.generation == window.generation {
            let cut = window.size / 2;
            window.excess += cut - self.pace.places.forget_permits(cut);
            (window.size, window.answered, window.generation) = (window.size - cut, 0, window.generation + 1);
        }
        self.generation = window.generation;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut window = lock(&self.pace.window);
        if let Some(place) = self.place.take().filter(|_| window.excess > 0) {
            window.excess -= 1;
            place.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn all_turns(pace: &Pace) -> Vec<Turn<'_>> {
        std::iter::from_fn(|| pace.turn().now_or_never()).collect()
    }

    #[test]
    fn each_burst_of_refusals_halves_it_down_to_one_and_answers_bring_it_back() {
        let pace = Pace::default();
        for expected in [32, 16, 8, 4, 2, 1, 1] {
            let mut turns = all_turns(&pace);
            assert_eq!(turns.len(), expected);
            turns.iter_mut().for_each(Turn::was_pushed_back);
        }
        for expected in (1..=32).chain([32]) {
            let turns = all_turns(&pace);
            assert_eq!(turns.len(), expected);
            turns.iter().for_each(Turn::was_answered);
        }
    }
}
