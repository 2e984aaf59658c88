groups:
  - name: eigenfold
    rules:
      - alert: EigenfoldNotServing
        expr: sum by (namespace, job) (eigenfold_ready_processes) == 0 or absent(eigenfold_ready_processes)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No server is ready. Read its log.}

      - alert: EigenfoldRequestsFailing
        expr: |
          sum by (namespace, job) (
            rate(eigenfold_requests_total{code=~"INTERNAL|UNKNOWN|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m])
          ) / sum by (namespace, job) (rate(eigenfold_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail on the server's side. Add servers if they are overloaded.}

      - alert: EigenfoldSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, le) (
            rate(eigenfold_request_seconds_bucket{method="Project"}[5m])
          )) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 1% of single points take more than 25 ms. Add servers.}

      - alert: EigenfoldProcessesDying
        expr: increase(eigenfold_process_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: Server processes keep dying. Check their memory limit.}

      - alert: EigenfoldCannotFollowStore
        expr: eigenfold_stale_processes > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A server cannot load the current version. Check the store or roll back.}

      - alert: EigenfoldInputHasChanged
        expr: |
          sum by (namespace, job) (rate(eigenfold_rows_total{outcome=~"novel|invalid"}[15m]))
          / sum by (namespace, job) (rate(eigenfold_rows_total[15m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Over 10% of rows are novel or invalid. Check the callers or re-fit.}

      - alert: EigenfoldModelIsOld
        expr: |
          group by (namespace, job, version) (eigenfold_model_info)
          and on (namespace, job, version) eigenfold_model_info offset 3d
        for: 1h
        labels: {severity: warning}
        annotations: {summary: The same version was served three days ago. Run eigenfold versions.}

      - alert: EigenfoldRefitFailed # needs kube-state-metrics
        expr: |
          group by (namespace, cronjob) (kube_cronjob_status_active{cronjob="eigenfold-refit"} == 0)
          and on (namespace, cronjob) kube_cronjob_status_last_schedule_time
          unless on (namespace, cronjob) (
            kube_cronjob_status_last_successful_time
            >= on (namespace, cronjob) kube_cronjob_status_last_schedule_time
          )
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The last re-fit failed or was held back. Read the job's log.}
