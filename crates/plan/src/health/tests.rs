use serde_json::json;

use super::*;
use towpath_core::yaml::{Duplicates, File};

#[test]
fn agrees_with_the_corpus_on_built_in_kinds() {
    let Some(folder) = towpath_testkit::corpus("kstatus") else { return };
    let table = std::fs::read_to_string(folder.join("EXPECTED.tsv")).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    assert!(rows.len() > 40);
    for row in rows {
        let file = File::new(row[0], &std::fs::read(folder.join(row[0])).unwrap()).unwrap();
        let object = file.documents(Duplicates::LastWins).unwrap()[0].to_json();
        assert_eq!(assess(&object, &[]).state.to_string(), row[3].replace("none", "Healthy"), "{}", row[0]);
    }
}

fn database(status: Value) -> Value {
    json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"generation": 2}, "status": status})
}

#[test]
fn custom_kinds_go_by_their_conditions_and_generation() {
    let condition = |name: &str, status: &str, reason: &str| json!({"conditions": [{"type": name, "status": status, "reason": reason}]});
    for (status, expected) in [
        (json!({}), HealthState::Healthy),
        (condition("Ready", "True", ""), HealthState::Healthy),
        (condition("Ready", "False", "Creating"), HealthState::Progressing),
        (condition("Ready", "False", "ProvisioningFailed"), HealthState::Degraded),
        (condition("Stalled", "True", ""), HealthState::Degraded),
        (
            json!({"observedGeneration": 1, "conditions": [{"type": "Ready", "status": "True"}]}),
            HealthState::Progressing,
        ),
        (
            json!({"conditions": [{"type": "Ready", "status": "True", "observedGeneration": 1}]}),
            HealthState::Progressing,
        ),
    ] {
        assert_eq!(assess(&database(status.clone()), &[]).state, expected, "{status}");
    }
}

#[test]
fn a_rule_reads_the_field_that_it_names() {
    let rule = json!({"group": "example.com", "kind": "Database", "field": "/status/phase", "healthy": ["Up"], "degraded": ["Down"]});
    let rules = [serde_json::from_value(rule).unwrap()];
    let state = |phase: Value| assess(&database(json!({"phase": phase})), &rules).state;
    assert_eq!(state("Up".into()), HealthState::Healthy);
    assert_eq!(state("Down".into()), HealthState::Degraded);
    assert_eq!(state("Booting".into()), HealthState::Progressing);
    assert_eq!(state(Value::Null), HealthState::Progressing);
}
