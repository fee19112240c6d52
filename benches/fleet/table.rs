//! Collects the results, each with its goal, and prints them as one table at the end.

#[derive(Default)]
pub struct Table(Vec<String>);

/// Formats a time briefly, since even three digits are more than a run can repeat.
pub fn seconds(time: f64) -> String {
    match time {
        ..1.0 => format!("{:.0} ms", time * 1000.0),
        ..10.0 => format!("{time:.2} s"),
        _ => format!("{time:.1} s"),
    }
}

impl Table {
    pub fn add(&mut self, work: &str, ours: &str, beside: &str, goal: &str, is_met: bool) {
        let row = format!("| {work} | {ours} | {beside} | {goal} | {} |", if is_met { "yes" } else { "**no**" });
        eprintln!("bench: {row}");
        self.0.push(row);
    }

    /// Adds a row that compares Towpath with a peer. `lead` is how many times as fast as the peer Towpath is.
    pub fn race(&mut self, work: &str, ours: f64, (peer, theirs): (&str, f64), (lead, goal): (f64, f64)) {
        let beside = format!("{peer}: {}, {lead:.1}×", seconds(theirs));
        self.add(work, &seconds(ours), &beside, &format!("{goal}× as fast"), lead >= goal);
    }

    pub fn under(&mut self, work: &str, time: f64, limit: f64) {
        self.add(work, &seconds(time), "", &format!("under {}", seconds(limit)), time < limit);
    }

    /// Adds a row whose goal is a 95th percentile below `limit`. `times` must be sorted.
    pub fn latency(&mut self, work: &str, times: &[f64], limit: f64) {
        let ours = format!("median {}, p95 {}", seconds(times[times.len() / 2]), seconds(p95(times)));
        self.add(work, &ours, "", &format!("p95 under {}", seconds(limit)), p95(times) < limit);
    }

    pub fn print(&self) {
        if !self.0.is_empty() {
            println!("\n| Work | Towpath | Beside | Goal | Met |\n|---|---|---|---|---|\n{}", self.0.join("\n"));
        }
    }
}

/// Returns the 95th percentile of sorted values.
pub fn p95(values: &[f64]) -> f64 {
    values[(values.len() * 95).div_ceil(100) - 1]
}
