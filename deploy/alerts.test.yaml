# For `promtool test rules`. Each alert is quiet at first, and fires once its cause has lasted.
rule_files: [chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'towpath_build_info{version="1"}', values: 1x30 stale}
    alert_rule_test:
      - {alertname: TowpathDown, eval_time: 30m}
      - alertname: TowpathDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No Towpath server answers Prometheus."}
  - interval: 1m
    input_series:
      - {series: 'towpath_project_held{project="shop",instance="a"}', values: 1x30 0x60}
      - {series: 'towpath_project_held{project="shop",instance="b"}', values: 0x90}
    alert_rule_test:
      - {alertname: TowpathProjectNotHeld, eval_time: 33m}
      - alertname: TowpathProjectNotHeld
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, project: shop}
            exp_annotations: {summary: "No replica holds project shop."}
  - interval: 1m
    input_series:
      - {series: 'towpath_database_ok{instance="a"}', values: 1x30 0x60}
    alert_rule_test:
      - {alertname: TowpathDatabaseUnavailable, eval_time: 33m}
      - alertname: TowpathDatabaseUnavailable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot use its database."}
  - interval: 1m
    input_series:
      - {series: 'towpath_config_ok{instance="a"}', values: 1x30 0x60}
      - {series: 'towpath_config_ok{instance="b"}', values: 1x90}
    alert_rule_test:
      - {alertname: TowpathConfigInvalid, eval_time: 33m}
      - alertname: TowpathConfigInvalid
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Towpath refuses its config file."}
  - interval: 1m
    input_series:
      - {series: 'towpath_repository_ok{project="shop"}', values: 1x30 0x60}
    alert_rule_test:
      - {alertname: TowpathRepositoryFailing, eval_time: 40m}
      - alertname: TowpathRepositoryFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop}
            exp_annotations: {summary: "The repository of shop cannot be fetched or read."}
  - interval: 1m
    input_series:
      - {series: 'towpath_services{project="shop",stage="dev",sync="Unreachable",health="Unknown"}', values: 0x30 2x90}
      - {series: 'towpath_services{project="shop",stage="qa",sync="Synced",health="Healthy"}', values: 5x120}
    alert_rule_test:
      - {alertname: TowpathClusterUnreachable, eval_time: 38m}
      - alertname: TowpathClusterUnreachable
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop, stage: dev}
            exp_annotations: {summary: "The cluster does not answer in shop/dev."}
  - interval: 1m
    input_series:
      - {series: 'towpath_services{project="shop",stage="dev",sync="Failed",health="Healthy"}', values: 0x30 2x90}
      - {series: 'towpath_services{project="shop",stage="qa",sync="Synced",health="Healthy"}', values: 5x120}
    alert_rule_test:
      - {alertname: TowpathServiceFailed, eval_time: 43m}
      - alertname: TowpathServiceFailed
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop, stage: dev}
            exp_annotations: {summary: "A service does not render or apply in shop/dev."}
  - interval: 1m
    input_series:
      - {series: 'towpath_services{project="shop",stage="dev",sync="Synced",health="Degraded"}', values: 0x30 2x90}
      - {series: 'towpath_services{project="shop",stage="qa",sync="Synced",health="Healthy"}', values: 5x120}
    alert_rule_test:
      - {alertname: TowpathServiceUnhealthy, eval_time: 43m}
      - alertname: TowpathServiceUnhealthy
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop, stage: dev}
            exp_annotations: {summary: "A service is degraded or missing in shop/dev."}
  - interval: 1m
    input_series:
      - {series: 'towpath_services{project="shop",stage="dev",sync="Waiting",health="Progressing"}', values: 0x30 2x90}
      - {series: 'towpath_services{project="shop",stage="qa",sync="Synced",health="Healthy"}', values: 5x120}
    alert_rule_test:
      - {alertname: TowpathServiceStuck, eval_time: 88m}
      - alertname: TowpathServiceStuck
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop, stage: dev}
            exp_annotations: {summary: "A service has been out of sync for an hour in shop/dev."}
  - interval: 1m
    input_series:
      - {series: 'towpath_holds{project="shop"}', values: 0x30 1x90}
    alert_rule_test:
      - {alertname: TowpathHoldWaiting, eval_time: 80m}
      - alertname: TowpathHoldWaiting
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: info, project: shop}
            exp_annotations: {summary: "A held step of shop waits for a person."}
  - interval: 1m
    input_series:
      - {series: 'towpath_drift_repairs_total{project="shop"}', values: 0+1x90}
      - {series: 'towpath_drift_repairs_total{project="once"}', values: 0x10 50x80}
    alert_rule_test:
      - {alertname: TowpathDriftRecurring, eval_time: 30m}
      - alertname: TowpathDriftRecurring
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop}
            exp_annotations: {summary: "Something keeps changing the objects of shop."}
  - interval: 1m
    input_series:
      - {series: 'towpath_runs_total{project="shop",result="fail"}', values: 0x30 4x60}
      - {series: 'towpath_runs_total{project="busy",result="fail"}', values: 0x30 4x60}
      - {series: 'towpath_runs_total{project="busy",result="pass"}', values: 0+1x90}
    alert_rule_test:
      - {alertname: TowpathRunsFailing, eval_time: 40m}
      - alertname: TowpathRunsFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: info, project: shop}
            exp_annotations: {summary: "Runs of shop have failed for an hour, and none has passed."}
  - interval: 1m
    input_series:
      - {series: 'towpath_api_request_seconds_count{code="200"}', values: 0+50x90}
      - {series: 'towpath_api_request_seconds_count{code="503"}', values: 0+1x30 40+10x60}
    alert_rule_test:
      - {alertname: TowpathApiErrors, eval_time: 40m}
      - alertname: TowpathApiErrors
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 5% of the requests to Towpath's API fail."}
  - interval: 1m
    input_series:
      - {series: 'towpath_tokens_expiring{project="shop",instance="a"}', values: 0x30 1x90}
    alert_rule_test:
      - {alertname: TowpathTokenExpiring, eval_time: 80m}
      - alertname: TowpathTokenExpiring
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning, project: shop}
            exp_annotations: {summary: "A token of shop expires within two weeks."}
