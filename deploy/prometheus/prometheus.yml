global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: toolq
    authorization:
      credentials_file: metrics-token # holds the config's `metricsToken`
    static_configs:
      # Every endpoint reports the whole fleet, so one is enough, even behind a balancer.
      - targets: ["gateway:8720"]
        # Endpoints with the same `fleet` are copies of each other to the alerts and the dashboard.
        labels: {fleet: main}
