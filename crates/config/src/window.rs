//! A span of time in a time zone, once or recurring: a freeze, or a pool's busy hours.

use chrono::{DateTime, Datelike, Days, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone, Utc, Weekday};
use chrono_tz::Tz;

use towpath_core::problem::{Problem, Result};
use towpath_core::wording::nearest;

#[derive(Clone, Debug)]
pub struct Window {
    zone: Tz,
    from: Boundary,
    until: Boundary,
}

/// The start or the end of a window.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Boundary {
    Once(NaiveDateTime),
    /// Without a weekday, the time recurs every day.
    Recurring(Option<Weekday>, NaiveTime),
}

impl Boundary {
    fn parse(text: &str) -> Result<Self> {
        let time = |text: &str| {
            ["%H:%M", "%H:%M:%S"].iter().find_map(|form| NaiveTime::parse_from_str(text.trim(), form).ok())
        };
        let day = |day: &str, at: NaiveTime| match day.parse::<Weekday>() {
            Ok(weekday) => Some(Self::Recurring(Some(weekday), at)),
            // At the ends of the calendar, adding an hour overflows.
            Err(_) => day
                .parse::<NaiveDate>()
                .ok()
                .filter(|date| (0..=9999).contains(&date.year()))
                .map(|date| Self::Once(date.and_time(at))),
        };
        let with_time = text.trim().rsplit_once([' ', 'T']).and_then(|(first, rest)| day(first.trim(), time(rest)?));
        let found =
            with_time.or_else(|| day(text.trim(), NaiveTime::MIN)).or_else(|| Some(Self::Recurring(None, time(text)?)));
        found.ok_or_else(|| {
            Problem::new(format!("`{text}` is not a time"))
                .hint("write it like `2026-12-24 18:00`, `Fri 16:00` or `22:00`")
        })
    }

    /// Lists the boundary's occurrences in the eight days on each side of `around`, in order.
    fn near(self, around: NaiveDate) -> Vec<NaiveDateTime> {
        match self {
            Self::Once(moment) => vec![moment],
            Self::Recurring(weekday, time) => {
                let days = (around - Days::new(8)).iter_days().take(17);
                days.filter(|day| weekday.is_none_or(|weekday| day.weekday() == weekday))
                    .map(|day| day.and_time(time))
                    .collect()
            }
        }
    }
}

impl Window {
    pub fn new(from: &str, until: &str, time_zone: &str) -> Result<Self> {
        let zone = time_zone.parse().map_err(|_| {
            let near = nearest(time_zone, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()));
            Problem::new(format!("`{time_zone}` is not a time zone"))
                .hint(format!("write an IANA name, such as {}", near.unwrap_or("Europe/Berlin or UTC")))
        })?;
        let from = Boundary::parse(from)?;
        let until = Boundary::parse(until)?;
        let ends_after_start = match (from, until) {
            (Boundary::Once(from), Boundary::Once(until)) => from < until,
            (Boundary::Recurring(first_day, _), Boundary::Recurring(last_day, _)) => {
                first_day.is_some() == last_day.is_some() && from != until
            }
            _ => false,
        };
        if !ends_after_start {
            let hint = "give `from` and `until` the same form: both with a date, with a weekday, or with a time alone";
            return Err(Problem::new("this window does not end after it starts").hint(hint));
        }
        Ok(Self { zone, from, until })
    }

    /// Returns when the window ends, if `now` is within it.
    pub fn end(&self, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let today = now.with_timezone(&self.zone).date_naive();
        // A time that the clocks skip counts as the hour after.
        let instant = |local: NaiveDateTime| {
            let found = [local, local + TimeDelta::hours(1)]
                .into_iter()
                .find_map(|local| self.zone.from_local_datetime(&local).earliest());
            found.map(|instant| instant.to_utc())
        };
        let start = self.from.near(today).into_iter().rfind(|from| instant(*from).is_some_and(|from| from <= now))?;
        self.until.near(today).into_iter().find(|until| *until > start).and_then(instant).filter(|end| now < *end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(from: &str, until: &str) -> Result<Window> {
        Window::new(from, until, "Europe/Berlin")
    }

    #[test]
    fn a_window_holds_by_the_clocks_of_its_zone() {
        for (from, until, now, end) in [
            ("2026-12-24", "2026-12-27T06:30", "2026-12-23T23:00:00Z", Some("2026-12-27T05:30:00Z")),
            ("2026-12-24", "2026-12-27", "2026-12-23T22:59:59Z", None),
            ("Fri 16:00", "Mon 08:00", "2026-03-28T12:00:00Z", Some("2026-03-30T06:00:00Z")),
            ("Fri 16:00", "Mon 08:00", "2026-03-30T06:00:00Z", None),
            ("Thursday", "Tue", "2026-12-25T12:00:00Z", Some("2026-12-28T23:00:00Z")),
            ("22:00", "02:30", "2026-03-28T23:00:00Z", Some("2026-03-29T01:30:00Z")),
            ("22:00", "06:00", "2026-07-01T12:00:00Z", None),
        ] {
            let found = window(from, until).unwrap().end(now.parse().unwrap());
            assert_eq!(found, end.map(|end| end.parse().unwrap()), "{from} to {until} at {now}");
        }
    }

    #[test]
    fn a_window_that_makes_no_sense_is_refused() {
        for (from, until) in [("2026-12-27", "2026-12-24"), ("Fri 16:00", "08:00"), ("9:00", "09:00"), ("soon", "Mon")]
        {
            assert!(window(from, until).is_err(), "{from} to {until}");
        }
    }
}
