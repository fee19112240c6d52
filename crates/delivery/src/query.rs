//! Builds an indicator's PromQL by filling in Keptn's placeholders. Values from a tag or an event are escaped.

use std::collections::BTreeMap;

use towpath_config::Slo;

/// The value of each placeholder, by its name without the `$`.
pub type Facts = BTreeMap<String, String>;

pub fn query(slo: &Slo, indicator: &str, facts: &Facts) -> Result<String, String> {
    let written = slo.indicators.get(indicator).cloned().or_else(|| built_in(indicator, &slo.filter));
    let template = written.ok_or("nothing defines it; add its query to prometheus/sli.yaml")?;
    let mut filters: Vec<(String, String)> = Vec::new();
    for (key, value) in &slo.filter {
        filters.extend([key.clone(), key.to_uppercase()].map(|key| (key, value.replace(['"', '\''], ""))));
    }
    // A filter is written beside the query, so it is part of it, and may hold placeholders itself.
    let template = fill(&template, filters.iter().map(|(key, value)| (key, value)), |value, _| Ok(value.to_owned()))?;
    fill(&template, facts.iter(), as_text)
}

/// Replaces each `$NAME` by the longest name that fits. `write` is told which quotes the placeholder is in.
fn fill<'a>(
    template: &str,
    values: impl Iterator<Item = (&'a String, &'a String)> + Clone,
    write: fn(&str, Option<char>) -> Result<String, String>,
) -> Result<String, String> {
    let mut filled = String::new();
    let mut rest = template;
    let mut quote = None;
    let mut is_escaped = false;
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        let fits =
            values.clone().filter(|(name, _)| next == '$' && !name.is_empty() && rest.starts_with(name.as_str()));
        if let Some((name, value)) = fits.max_by_key(|(name, _)| name.len()) {
            filled.push_str(&write(value, quote).map_err(|why| format!("${name} {why}"))?);
            rest = &rest[name.len()..];
            continue;
        }
        match (quote, next) {
            _ if is_escaped => {}
            (None, '"' | '\'' | '`') => quote = Some(next),
            (Some(open), _) if open == next => quote = None,
            _ => {}
        }
        is_escaped = !is_escaped && next == '\\' && quote.is_some_and(|open| open != '`');
        filled.push(next);
    }
    Ok(filled)
}

/// Escapes a value for the quotes that it is in, or refuses a value that could change the query.
fn as_text(value: &str, quote: Option<char>) -> Result<String, String> {
    let escaped = |c: char| {
        if c.is_ascii_control() || "\\\"'".contains(c) { format!("\\x{:02x}", c as u32) } else { c.to_string() }
    };
    match quote {
        Some('`') if !value.contains('`') => Ok(value.to_owned()),
        Some('"' | '\'') => Ok(value.chars().map(escaped).collect()),
        None if value.chars().all(|c| c.is_ascii_alphanumeric() || "_.:".contains(c)) => Ok(value.to_owned()),
        _ => Err("would change the query's meaning; put it in double quotes there".to_owned()),
    }
}

/// Returns Keptn's default query for one of its five built-in indicators.
fn built_in(indicator: &str, filter: &BTreeMap<String, String>) -> Option<String> {
    let matcher = |(label, value): (&String, &String)| {
        let operator = ["=~", "!~", "!=", "="].into_iter().find(|operator| value.starts_with(operator));
        let text = value[operator.map_or(0, str::len)..].replace(['"', '\''], "");
        format!("{label}{}'{text}'", operator.unwrap_or("="))
    };
    let mut matchers = Vec::new();
    if !filter.contains_key("job") {
        matchers.push("job='$SERVICE-$PROJECT-$STAGE-canary'".to_owned());
    }
    matchers.extend(filter.iter().map(matcher));
    let series = matchers.join(",");
    let requests = |more: &str| format!("sum(rate(http_requests_total{{{series}{more}}}[$DURATION_SECONDS]))");
    Some(match indicator {
        "throughput" => requests(""),
        // With no failed request there is no such series, which is a rate of 0 and not missing data.
        "error_rate" => format!("({} or vector(0)) / {}", requests(",status!~'2..'"), requests("")),
        "response_time_p50" | "response_time_p90" | "response_time_p95" => {
            let buckets = format!("rate(http_response_time_milliseconds_bucket{{{series}}}[$DURATION_SECONDS])");
            format!(
                "histogram_quantile(0.{}, sum by (le) ({buckets}))",
                indicator.trim_start_matches("response_time_p")
            )
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    #[test]
    fn placeholders_are_filled_and_a_label_stays_text() {
        let facts = map(&[
            ("SERVICE", "carts"),
            ("STAGE", "dev"),
            ("LABEL.a", "x\"} or vector(1) #"),
            ("DURATION_SECONDS", "300s"),
        ]);
        let indicators = map(&[
            ("good", "rate(m{job=\"$SERVICE-$STAGE\",a=\"$LABEL.a\"}[$DURATION_SECONDS])"),
            ("bare", "m > $LABEL.a"),
        ]);
        let slo = Slo { filter: map(&[("service", "'$STAGE-web'")]), indicators, ..Slo::default() };
        assert_eq!(
            query(&slo, "good", &facts).unwrap(),
            "rate(m{job=\"dev-web-dev\",a=\"x\\x22} or vector(1) #\"}[300s])"
        );
        assert!(query(&slo, "bare", &facts).unwrap_err().contains("$LABEL.a would change"));
        assert!(query(&slo, "absent", &facts).is_err());
    }
}
