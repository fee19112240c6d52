# docs/operations.md says what each means.
groups:
  - name: towpath
    rules:
      - alert: TowpathDown
        expr: absent(towpath_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Towpath server answers Prometheus."
      - alert: TowpathProjectNotHeld
        expr: max by (project) (towpath_project_held) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica holds project {{ $labels.project }}."
      - alert: TowpathDatabaseUnavailable
        expr: towpath_database_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its database."
      - alert: TowpathConfigInvalid
        expr: min(towpath_config_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Towpath refuses its config file."
      - alert: TowpathRepositoryFailing
        expr: min by (project) (towpath_repository_ok) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The repository of {{ $labels.project }} cannot be fetched or read."
      - alert: TowpathClusterUnreachable
        expr: sum by (project, stage) (towpath_services{sync="Unreachable"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cluster does not answer in {{ $labels.project }}/{{ $labels.stage }}."
      - alert: TowpathServiceFailed
        expr: sum by (project, stage) (towpath_services{sync="Failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A service does not render or apply in {{ $labels.project }}/{{ $labels.stage }}."
      - alert: TowpathServiceUnhealthy
        expr: sum by (project, stage) (towpath_services{health=~"Degraded|Missing", sync!="Suspended"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A service is degraded or missing in {{ $labels.project }}/{{ $labels.stage }}."
      - alert: TowpathServiceStuck
        expr: sum by (project, stage) (towpath_services{sync=~"Syncing|Waiting|Drifted"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A service has been out of sync for an hour in {{ $labels.project }}/{{ $labels.stage }}."
      - alert: TowpathHoldWaiting
        expr: max by (project) (towpath_holds) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "A held step of {{ $labels.project }} waits for a person."
      - alert: TowpathDriftRecurring
        expr: sum by (project) (increase(towpath_drift_repairs_total[30m])) > 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing the objects of {{ $labels.project }}."
      - alert: TowpathRunsFailing
        expr: >-
          sum by (project) (increase(towpath_runs_total{result="fail"}[1h])) >= 3
          unless sum by (project) (increase(towpath_runs_total{result=~"pass|warning"}[1h])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Runs of {{ $labels.project }} have failed for an hour, and none has passed."
      - alert: TowpathTokenExpiring
        expr: max by (project) (towpath_tokens_expiring) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A token of {{ $labels.project }} expires within two weeks."
      - alert: TowpathApiErrors
        expr: >-
          sum(rate(towpath_api_request_seconds_count{code=~"5.."}[5m]))
          / sum(rate(towpath_api_request_seconds_count[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to Towpath's API fail."
