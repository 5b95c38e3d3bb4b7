# Prometheus alert rules. Scrape each router's /metrics with KVLANE_SECRET, as a tenant's key hides the fleet.
# Routers each count their own requests, which are summed. They all report the same stores, which are not.
groups:
  - name: kvlane
    rules:
      - alert: KvlaneLowHitRate
        # Predictions count the replies that reported their cached tokens.
        expr: |
          sum by (job, tenant) (rate(kvlane_cached_tokens_total[15m]))
            / sum by (job, tenant) (rate(kvlane_prompt_tokens_total[15m])) < 0.5
          and sum by (job, tenant) (increase(kvlane_predictions_total[15m])) >= 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} reads only {{ $value | humanizePercentage }} of its prompts from the cache"
          description: "`kvlane stats --tenant {{ $labels.tenant }}` names the causes and their fixes."

      - alert: KvlaneFailures
        expr: |
          sum by (job) (rate(kvlane_failed_requests_total[5m])) / sum by (job) (rate(kvlane_requests_total[5m])) > 0.05
          and sum by (job) (increase(kvlane_failed_requests_total[5m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail"
          description: "/stats/requests gives the status and worker of each."

      - alert: KvlaneWorkerDown
        expr: min by (job, worker) (kvlane_worker_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.worker }} is down"
          description: "`kvlane stats` shows its problem."

      - alert: KvlaneLoadSkew
        # A few conversations cannot spread evenly, so the busiest worker must also have several requests at once.
        expr: |
          max by (job) (sum by (job, worker) (rate(kvlane_worker_prompt_tokens_total[15m]) and kvlane_worker_up == 1))
            / avg by (job) (sum by (job, worker) (rate(kvlane_worker_prompt_tokens_total[15m]) and kvlane_worker_up == 1))
            > 1.5
          and max by (job) (sum by (job, worker) (avg_over_time(kvlane_worker_running_requests[15m]))) > 4
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'The busiest worker gets {{ $value | printf "%.1f" }} times the mean of prompt tokens'
          description: "See /stats/workers and /stats/ring. Workers of different models or speeds differ by design."

      - alert: KvlaneLeasesBroken
        expr: max by (job, store) (increase(kvlane_store_leases_broken_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} keeps evicting blocks before their TTL ends"
          description: "Raise --dram, add --disk, or set --tenant-quota."

      - alert: KvlaneStoreProblem
        expr: max by (job, store) (kvlane_store_problems) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} has a problem with its disk or with Redis"
          description: "`kvlane store stats {{ $labels.store }}` names it."

      - alert: KvlaneStoreGone
        # A store that does not answer has no series.
        expr: max by (job, store) (max_over_time(kvlane_store_problems[1h])) unless on (job, store) kvlane_store_problems
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router hears from store {{ $labels.store }}"
          description: "Its workers recompute whatever their own caches lack."
