# As it stands, this fits deploy/compose. Elsewhere, list every broker and every frontend.
global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: capq-broker
    authorization: {credentials_file: /run/secrets/capq_read_token}
    static_configs:
      - targets: ["broker:7772"]
  - job_name: capq-frontend
    static_configs:
      - targets: ["frontend:7770"]
