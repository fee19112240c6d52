//! One criterion of an objective, such as `<600` or `<=+10%`.

use towpath_core::problem::{Problem, Result};

/// Sums and products of numbers up to this stay finite, which the history's JSON needs.
pub(super) const MAX_NUMBER: f64 = 1e100;

#[derive(Clone, Debug)]
pub struct Criterion {
    pub text: String,
    operator: Operator,
    target: Target,
}

#[derive(Clone, Copy, Debug)]
enum Operator {
    Below,
    AtMost,
    Exactly,
    AtLeast,
    Above,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Fixed(f64),
    Offset(f64),
    Percent(f64),
}

impl Criterion {
    pub fn parse(text: &str) -> Result<Self> {
        let packed: String = text.split_whitespace().collect();
        let read = || {
            use Operator::*;
            let operators = [("<=", AtMost), (">=", AtLeast), ("<", Below), (">", Above), ("=", Exactly)];
            let (rest, operator) =
                operators.iter().find_map(|(sign, operator)| Some((packed.strip_prefix(sign)?, *operator)))?;
            let number = rest
                .strip_suffix('%')
                .unwrap_or(rest)
                .parse::<f64>()
                .ok()
                .filter(|number| number.abs() <= MAX_NUMBER)?;
            let target = if rest.ends_with('%') {
                Target::Percent(number)
            } else if rest.starts_with(['+', '-']) {
                Target::Offset(number)
            } else {
                Target::Fixed(number)
            };
            Some(Self { text: packed.clone(), operator, target })
        };
        read().ok_or_else(|| {
            Problem::new(format!("`{text}` is not a criterion"))
                .hint("write <, <=, =, >= or >, and a number: `<600`, or against earlier results `<=+10%`")
        })
    }

    /// Returns the number to compare with. It is `None` for a criterion that needs earlier results while there are
    /// none.
    pub fn target(&self, baseline: Option<f64>) -> Option<f64> {
        match self.target {
            Target::Fixed(number) => Some(number),
            Target::Offset(number) => Some(baseline? + number),
            // The operations are in this order so that the result is rounded as in Keptn.
            Target::Percent(number) => Some(baseline? * (100.0 + number) / 100.0),
        }
    }

    pub fn is_met(&self, value: f64, baseline: Option<f64>) -> bool {
        self.target(baseline).is_none_or(|target| match self.operator {
            Operator::Below => value < target,
            Operator::AtMost => value <= target,
            Operator::Exactly => value == target,
            Operator::AtLeast => value >= target,
            Operator::Above => value > target,
        })
    }
}
